"""Ops whose results can be recomputed on some devices, and have to be stored on others."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _reasons
from .names import CONVOLUTIONS
from .op import Op, tensors_in

#: Up to this many elements, CPU kernels such as `index_put` use one thread, so their result is deterministic.
_SERIAL_ELEMENTS = 1024


def refusal_on_device(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Return why this call cannot be recomputed on its device, or None if it can. `op.depends_on_device` must hold."""
    if op.name == "_to_copy" and kwargs.get("device") is None:  # only the dtype changes, as in autocast's casts
        return None
    # A fused recurrent layer is always recomputed with gradients on. If they are off now, forward uses a different
    # kernel, whose result may differ.
    if op.workspace is not None:
        return None if torch.is_grad_enabled() else _reasons.NOT_REPEATABLE
    tensors = list(tensors_in(args))
    if op.name in ("_to_copy", "copy_"):
        devices = {tensor.device for tensor in tensors} | {kwargs.get("device") or tensors[0].device}
        return _reasons.WOULD_SYNCHRONISE if len(devices) > 1 else None
    if op.name in CONVOLUTIONS:
        return _cudnn_refusal(op.argument(op.position("transposed"), args, kwargs)) if tensors[0].is_cuda else None
    if all(tensor.is_cpu for tensor in tensors):
        parallel = op.races and torch.get_num_threads() > 1
        return _reasons.NOT_REPEATABLE if parallel and max(t.numel() for t in tensors) > _SERIAL_ELEMENTS else None
    if op.races_on_accelerators:
        return _reasons.NOT_REPEATABLE
    # The remaining ops have a result whose shape depends on the data, so repeating them would make the host wait for
    # the device. `index` is tagged as such an op, but waits only if an index is a mask or is on another device.
    by_position = op.name == "index" and all(t.dtype not in (torch.bool, torch.uint8) for t in tensors[1:])
    return None if by_position and len({t.device for t in tensors}) == 1 else _reasons.WOULD_SYNCHRONISE


def _cudnn_refusal(transposed: bool) -> str | None:
    cudnn = torch.backends.cudnn
    if not cudnn.enabled:
        return None
    # Each thread benchmarks the algorithms separately, so backward's thread may pick another than forward did.
    if cudnn.benchmark:
        return _reasons.TUNED
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return _reasons.NOT_REPEATABLE if transposed and not deterministic else None
