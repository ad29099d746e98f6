"""The state that a block (a submodule such as one layer) had in forward, kept for its second call in backward.

The second call must see the same state as the first, and must leave no trace. So it gets the random generator states,
torch's global settings, the Python attributes and the small tensors that the first call had, and the current ones are
restored afterwards.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._graph import settings
from ._rerun_checks import is_plain
from ._snapshot import Snapshot, random_states
from ._tensors import geometry_of
from ._torch.dynamo import autocast_like_now
from ._torch.flags import attention_settings
from ._torch.modules import forward_hooks_of
from ._torch.nodes import gradient_hooks_of
from ._torch.tensors import keeping_version, version_of
from ._variables import reach_of

#: A block's buffers and other tensors below this many bytes, such as batch norm statistics, are copied before each
#: forward call, so that the second call in backward can start from the same values.
_SMALL = 1 << 20
_SETTINGS = [*settings.ALL, *attention_settings()]


class ForwardState:
    """A record of `module`, of its arguments and of torch's global state, made just before the module is called."""

    def __init__(self, module: nn.Module, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        #: The arguments for the second call, by position or keyword.
        self._arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._given = {place: Snapshot((), [argument]) for place, argument in self._arguments.items()}
        # The hooks of the submodules also run twice, so record the objects and variables that those hooks refer to.
        parts = list(module.modules())
        reaches = [reach_of(hook) for part in parts for hook in forward_hooks_of(part)]
        named = [each for objects, _ in reaches for each in objects]
        self._variables = [variable for _, variables in reaches for variable in variables]
        self._own = Snapshot(dict.fromkeys([*parts, *_modules_of_hooks(named)]), named)
        # An attribute may hold a tensor from the previous step. That tensor's graph holds the previous `ForwardState`,
        # and so on, so keeping the tensor itself would keep every step alive that had no backward pass.
        self._own.detach_tensors()
        #: The module's parameters, buffers and other tensors, and the tensors among the arguments.
        self.tensors = [*self._own.tensors, *(each for given in self._given.values() for each in given.tensors)]
        self._rewind_generators = random_states()
        self._settings = [read() for read, _ in _SETTINGS]
        devices = {"cpu", *(tensor.device.type for tensor in self.tensors)} - {"meta"}
        self._autocasts = [autocast_like_now(device) for device in devices]
        self._copied = {id(each) for each in self._own.tensors if _is_small_buffer(each)}
        #: Each plain tensor, with the data that it should have in the second call: a copy, or else an alias.
        self._data = [
            (tensor, tensor.detach().clone() if id(tensor) in self._copied else tensor.data)
            for tensor in self.tensors
            if is_plain(tensor)
        ]
        read = (each for each in self.tensors if id(each) not in self._copied and not each.is_inference())
        self._versions = [(tensor, version_of(tensor)) for tensor in read]
        self._trained = [(parameter, parameter.requires_grad) for parameter in module.parameters()]

    @property
    def args(self) -> list[Any]:
        return [argument for place, argument in self._arguments.items() if type(place) is int]

    @property
    def kwargs(self) -> dict[str, Any]:
        return {place: argument for place, argument in self._arguments.items() if type(place) is str}

    def changed_tensor(self) -> Tensor | None:
        """Return a tensor that has been modified in place since the record was made, and of which there is no copy."""
        return next((tensor for tensor, version in self._versions if version_of(tensor) != version), None)

    def copy_filled_arguments(self) -> None:
        """Replace each argument in which the module has put a result, such as a cache, with a copy of its old state.

        The result's autograd graph holds this object, which holds the argument. Python cannot collect that cycle, so
        without a backward pass it would never be freed. The copy shares its tensors with the original.
        """
        for place, given in self._given.items():
            shared = {id(each): each for each in (*given.tensors, *given.closed)}
            now = Snapshot((), [self._arguments[place]]).tensors if given.is_changed() else []
            if any(tensor.requires_grad and id(tensor) not in shared for tensor in now):
                with contextlib.ExitStack() as stack:
                    _restore_for_now(given, stack)
                    self._arguments[place] = copy.deepcopy(self._arguments[place], shared)
                    self._given[place] = Snapshot((), [self._arguments[place]])

    @contextlib.contextmanager
    def restored(self, *, is_last: bool) -> Iterator[None]:
        """Put the recorded state in place for the body of a `with` statement, and then undo what that body changes.

        With `is_last`, the body may use up the record.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(random_states())
            self._rewind_generators()
            stack.callback(_write_settings, [read() for read, _ in _SETTINGS])
            _write_settings(self._settings)
            for snapshot in (self._own, *self._given.values()):
                _restore_for_now(snapshot, stack)
            for value, read, write in self._variables:
                stack.callback(write, read())
                write(value)
            for tensor, data in self._data:
                is_copy = id(tensor) in self._copied
                if is_copy:  # a write to the copy would advance the tensor's version
                    stack.enter_context(keeping_version(tensor))
                stack.callback(_set_data, tensor, tensor.data)
                _set_data(tensor, data.clone() if is_copy and not is_last else data)
            for parameter, was_trained in self._trained:
                if parameter.requires_grad != was_trained:
                    stack.callback(parameter.requires_grad_, not was_trained)
                    parameter.requires_grad_(was_trained)
            known = {key for each in self.tensors for hooks in gradient_hooks_of(each) for key in hooks}
            stack.callback(_remove_other_hooks, self.tensors, known)
            for context in (torch.inference_mode(False), torch.enable_grad(), *self._autocasts):
                stack.enter_context(context)  # type: ignore[arg-type]
            yield


def _modules_of_hooks(named: list[Any]) -> list[nn.Module]:
    """Return the modules among `named`, those without weights that `named` holds, such as metrics, and their parts."""
    held: list[Any] = [each for each in Snapshot((), named).closed if issubclass(type(each), nn.Module)]
    direct = set(map(id, named))
    found = (each for each in held if id(each) in direct or next(each.parameters(), None) is None)
    return [part for module in found for part in module.modules()]


def _is_small_buffer(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and is_plain(tensor) and tensor.nbytes < _SMALL and not tensor.requires_grad


def _restore_for_now(snapshot: Snapshot, stack: contextlib.ExitStack) -> None:
    stack.callback(snapshot.again().restore)
    snapshot.restore()


def _write_settings(values: list[object]) -> None:
    for (read, write), value in zip(_SETTINGS, values, strict=True):
        if read() != value:
            write(value)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if tensor.untyped_storage() is not data.untyped_storage() or geometry_of(tensor) != geometry_of(data):
        tensor.data = data


def _remove_other_hooks(tensors: list[Tensor], known: set[int]) -> None:
    """Remove the gradient hooks of `tensors` whose keys are not `known`. A hook that is added twice runs twice."""
    for hooks in (hooks for tensor in tensors for hooks in gradient_hooks_of(tensor)):
        for key in hooks.keys() - known:
            del hooks[key]
