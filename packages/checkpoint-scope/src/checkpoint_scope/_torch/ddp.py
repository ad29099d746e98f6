"""Access to DistributedDataParallel, which overwrites its module's buffers with rank 0's before each forward."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_DDP: Any = DistributedDataParallel


def running_ddp() -> nn.Module | None:
    """Return the DistributedDataParallel wrapper whose forward is running, if its module has buffers, or else None."""
    ddp = _DDP._active_ddp_module
    return ddp if ddp is not None and ddp.modules_buffers else None


def buffers_to_broadcast(ddp: Any) -> list[Tensor]:
    """Return the module buffers that the next forward of `ddp` will overwrite with those of rank 0."""
    return ddp.modules_buffers if ddp.will_sync_module_buffers() else []
