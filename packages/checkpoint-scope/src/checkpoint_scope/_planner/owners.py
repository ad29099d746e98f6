"""Finding the modules and optimizers that a training step may change, so that `fit` can restore them afterwards."""

import gc
from itertools import compress
from typing import Any

import torch
from torch import nn

_TRAINING_CLASSES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


def training_objects(named: list[object]) -> list[Any]:
    """Return all modules, optimizers, schedulers and gradient scalers in the process. Some may be listed twice.

    They are found through the garbage collector. A global forward hook could not tell which of them the training step
    uses, because no hook fires for a call such as `critic.forward(x)` or `metric.update(x)`.

    Args:
        named: Further objects to consider. `gc.get_objects` omits the objects that were created before a `gc.freeze()`.
    """
    objects = gc.get_objects()
    for each in named:
        objects += each.modules() if issubclass(type(each), nn.Module) else [each]  # type: ignore[attr-defined]
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _TRAINING_CLASSES)}
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))
