"""DistributedDataParallel, which overwrites its module's buffers with those of rank 0 before each forward pass."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_DDP: Any = DistributedDataParallel


def running_ddp() -> nn.Module | None:
    """The wrapper whose forward is running, if its module has buffers."""
    ddp = _DDP._active_ddp_module
    return ddp if ddp is not None and ddp.modules_buffers else None


def buffers_to_broadcast(ddp: Any) -> list[Tensor]:
    """The buffers that the wrapper's next forward will overwrite."""
    return ddp.modules_buffers if ddp.will_sync_module_buffers() else []
