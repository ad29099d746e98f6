"""The nodes of autograd's graph. Get a node only through this module, never from `grad_fn` or `next_functions`.

Autograd frees a long graph in a loop. But once Python has looked at a node, that node has a Python object for life,
and is freed by a recursive call (upstream:inspected-nodes-are-freed-recursively). We look at many nodes, so a long
graph could overflow the C stack. Therefore every node that this module returns is either one of at most `_MOST_COUNTED`
nodes that may be freed by recursion, or holds the nodes of its inputs through a `Link`, which frees them in a loop.
"""

import functools
import sys
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from .._chains import Link
from .dispatch import with_autograd_only
from .tensors import root_of, version_of

_C: Any = torch._C
_forward_ad: Any = torch.autograd.forward_ad

#: Autograd numbers the nodes of a thread in the order in which it makes them.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
CustomNode: Any = _C._FunctionBase

_KEY = "checkpoint_scope.freeing"
#: An object that is put in the metadata of each node that may be freed by recursion. Its reference count is therefore
#: the number of those nodes that are alive.
_COUNTED = object()
_MOST_COUNTED = 400


def node_of(tensor: Tensor) -> Any:
    """The `grad_fn` of a tensor that is not a view."""
    return _made_safe_to_free(tensor.grad_fn)


def node_of_view(view: Tensor) -> Any:
    """The `grad_fn` of any tensor, also from within a dispatch mode.

    After a write, asking for a view's node rebuilds it, for some views by running their ops again. Within a mode
    autograd would not see those ops, and the view would lose its base for good (upstream:mode-detaches-written-view).
    """
    if not version_of(view):
        return node_of(view)
    with with_autograd_only():
        return node_of(view)


def first_input_of(node: Any) -> tuple[Any, int]:
    """The node that made the first input of `node`, or None, and which of its outputs that input is."""
    edges = _inputs_of(node)
    return edges[0] if edges else (None, 0)


def _inputs_of(node: Any) -> list[tuple[Any, int]]:
    return [(_made_safe_to_free(earlier), output) for earlier, output in node.next_functions]


def running_node() -> Any:
    """The node that backward is running in this thread, or None."""
    return _made_safe_to_free(_C._current_autograd_node())


def saves_own_result(tensor: Tensor) -> bool:
    """Whether the op that made `tensor` saved it for backward, as `exp` and `softmax` do."""
    return hasattr(node_of(root_of(tensor)), "_raw_saved_result")


def may_be_own_result(tensor: Tensor, has_saved: Callable[[Any, Tensor], bool]) -> bool:
    """Whether the op or custom Function that is saving `tensor` may also have made it. Call this in a pack hook.

    `has_saved(node, tensor)` says whether a custom Function's node saves the tensor.
    """
    if tensor.is_leaf:
        return False
    if version_of(tensor) and root_of(tensor) is not tensor:  # asking a written view for its node can rebuild that
        return True
    try:
        node = node_of(tensor)
    except RuntimeError:  # a view that autograd will refuse; leave the error to it
        return True
    if isinstance(node, CustomNode):
        return has_saved(node, tensor)
    # An op makes its node before it saves anything. More nodes can come before it saves its result: the other nodes
    # of a `_foreach` op, those of forward-mode AD, and a new one for each argument that is a view of written memory.
    newest = next_node_number() - 1
    if number_of(node) == newest or _forward_ad._current_level >= 0 or type(node).__name__.startswith("Foreach"):
        return True
    kind: Any = type(node)
    if not _saves_tensors(kind):
        return False
    return any(number_of(earlier) == newest for earlier, _ in _inputs_of(node) if earlier is not None)


@functools.cache
def _saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind)) or kind.__name__ == "CppFunction"


def saved_integer(node: Any, name: str) -> Any:
    """An integer argument, or a tuple of them, of a node's op.

    torch returns a negative one as an unsigned number (upstream:saved-integers-are-unsigned).
    """
    saved = getattr(node, f"_saved_{name}")
    signed = [n - 2**64 if n is not None and n >= 2**63 else n for n in (saved if type(saved) is tuple else [saved])]
    return tuple(signed) if type(saved) is tuple else signed[0]


def _made_safe_to_free(node: Any) -> Any:
    if node is not None and _KEY not in (metadata := node.metadata):
        if sys.getrefcount(_COUNTED) < _MOST_COUNTED:
            metadata[_KEY] = _COUNTED
        else:
            _link_graph_behind(node)
    return node


def _link_graph_behind(last: Any) -> None:
    """Give `last` and every node before it a `Link` to the nodes of its inputs.

    Linking a node means looking at the nodes of its inputs, so those need links too, and so on.
    """
    unvisited = [last]
    while unvisited:
        node = unvisited.pop()
        metadata = node.metadata
        if type(metadata.get(_KEY)) is not Link:
            metadata[_KEY] = link = Link([earlier for earlier, _ in node.next_functions if earlier is not None])
            unvisited += link
