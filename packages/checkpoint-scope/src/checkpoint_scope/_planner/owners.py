"""Finding the modules and optimizers whose state a step may change."""

import gc
from itertools import compress
from typing import Any

import torch
from torch import nn

_TRAINING_CLASSES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


def training_objects(named: list[object]) -> list[Any]:
    """All modules, optimizers, schedulers and gradient scalers of the process. Some may be listed twice.

    A hook could not tell which of them a step uses: it may call `critic.forward` or `metric.update`, and no hook fires.

    Args:
        named: Objects to look at in any case, since the collector does not list those from before a `gc.freeze()`.
    """
    objects = gc.get_objects()
    for each in named:
        objects += each.modules() if issubclass(type(each), nn.Module) else [each]  # type: ignore[attr-defined]
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _TRAINING_CLASSES)}
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))
