"""What autograd's engine is doing in this thread."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

#: False within a custom Function's forward and under inference_mode, but true under no_grad.
outside_custom_function: Callable[[], bool] = _C._is_fwd_grad_enabled
#: The number of the running backward pass, or NO_BACKWARD.
backward_id: Callable[[], int] = _C._current_graph_task_id
NO_BACKWARD = -1
#: Whether the running backward pass retains its graph. Old versions cannot tell, so assume that it does.
retains_graph: Callable[[], bool] = getattr(_C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running pass succeeds. The engine drops the callback once it has restored thread state."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
