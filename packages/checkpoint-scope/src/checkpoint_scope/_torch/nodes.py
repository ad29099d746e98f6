"""Access to autograd's nodes. Always get a node through this module, never from `grad_fn` or `next_functions`.

Autograd normally frees a long graph in a loop. But once Python code has accessed a node, the node keeps a Python
object, and is freed by a recursive call (upstream:inspected-nodes-are-freed-recursively). We access many nodes, so
freeing a long graph could overflow the C stack.

This module therefore lets at most `_MOST_COUNTED` live nodes be freed recursively. Beyond that number, it gives each
node a `Link` to the nodes of its inputs, and the `Link` frees them in a loop.
"""

import contextlib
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

#: Returns the sequence number that autograd will give to the next node. The numbers increase within each thread.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
CustomNode: Any = _C._FunctionBase

_KEY = "checkpoint_scope.freeing"
#: A marker that we put in the metadata of each node that may be freed recursively. Its reference count therefore tells
#: us how many such nodes are alive.
_COUNTED = object()
_MOST_COUNTED = 400


def node_of(tensor: Tensor) -> Any:
    """Return `tensor.grad_fn`. If `tensor` may be a view, use `node_of_view` instead."""
    return _made_safe_to_free(tensor.grad_fn)


def node_of_view(view: Tensor) -> Any:
    """Return `view.grad_fn`, in a way that is safe for views and within a dispatch mode.

    After an in-place write, reading a view's `grad_fn` rebuilds the node, for some views by running their ops again.
    Within a mode autograd would not see those ops, and the view would be permanently disconnected from its base
    (upstream:mode-detaches-written-view).
    """
    if not version_of(view):
        return node_of(view)
    with with_autograd_only():
        return node_of(view)


def first_input_of(node: Any) -> tuple[Any, int]:
    """Return `node.next_functions[0]`, the node and output index of the first input, or (None, 0) without inputs."""
    edges = _inputs_of(node)
    return edges[0] if edges else (None, 0)


def _inputs_of(node: Any) -> list[tuple[Any, int]]:
    return [(_made_safe_to_free(earlier), output) for earlier, output in node.next_functions]


def running_node() -> Any:
    """Return the autograd node that backward is running in this thread, or None."""
    return _made_safe_to_free(_C._current_autograd_node())


class GradientHooks:
    """The backward hooks that a tensor and its autograd node have when this object is made."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._saved = {id(hooks): dict(hooks) for hooks in _gradient_hooks_of(tensor)}

    def is_changed(self) -> bool:
        return any(hooks != self._saved.get(id(hooks), {}) for hooks in _gradient_hooks_of(self._tensor))

    def restore(self) -> None:
        for hooks in _gradient_hooks_of(self._tensor):
            if hooks != (saved := self._saved.get(id(hooks), {})):
                hooks.clear()
                hooks.update(saved)


def _gradient_hooks_of(tensor: Any) -> list[dict[int, Any]]:
    """Return the dicts that hold the backward hooks of `tensor` and of its autograd node, keyed by handle id."""
    found = [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
    node = None
    with contextlib.suppress(RuntimeError):  # autograd rejects this view, and will raise its own error if it is used
        node = node_of_view(tensor)
    # Only the handle of a hook leads to a node's dicts, so add a hook for a moment.
    for handle in () if node is None else (node.register_prehook(print), node.register_hook(print)):
        found.append(handle.hooks_dict_ref())
        handle.remove()
    return [hooks for hooks in found if hooks is not None]


def saves_own_result(tensor: Tensor) -> bool:
    """Return whether the op that made `tensor` saved it for backward, as `exp` and `softmax` do."""
    return hasattr(node_of(root_of(tensor)), "_raw_saved_result")


def may_be_own_result(tensor: Tensor, has_saved: Callable[[Any, Tensor], bool]) -> bool:
    """Return whether `tensor` may be a result of the very op or custom Function that is now saving it.

    Call this from a pack hook. `has_saved(node, tensor)` must return whether a custom Function's node saves the tensor.
    """
    if tensor.is_leaf:
        return False
    # Reading `grad_fn` of a view that was written in place can rebuild its node, so give the safe answer without
    # looking.
    if version_of(tensor) and root_of(tensor) is not tensor:
        return True
    try:
        node = node_of(tensor)
    except RuntimeError:  # autograd rejects this view, and will raise its own error when the view is used
        return True
    if isinstance(node, CustomNode):
        return has_saved(node, tensor)
    # An op creates its autograd node before it saves anything, so an op's own result usually has the newest node. But
    # in three cases more nodes are created before the result is saved: by a `_foreach` op, by forward-mode AD, and for
    # an argument that is a view of memory written in place. The last line of this function tests for the third.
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
    """Return the argument `name`, an integer or a tuple of integers, that an autograd node saved from its op.

    torch returns negative integers as unsigned ones (upstream:saved-integers-are-unsigned), so we convert them back.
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
    """Give `last` and all autograd nodes before it a `Link` to their input nodes, so that they are freed in a loop.

    Linking a node accesses its input nodes from Python, which makes torch free those recursively too. So the walk has
    to continue through the whole graph.
    """
    unvisited = [last]
    while unvisited:
        node = unvisited.pop()
        metadata = node.metadata
        if type(metadata.get(_KEY)) is not Link:
            metadata[_KEY] = link = Link([earlier for earlier, _ in node.next_functions if earlier is not None])
            unvisited += link
