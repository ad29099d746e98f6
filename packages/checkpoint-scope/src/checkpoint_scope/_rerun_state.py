"""The state that a block (a submodule such as one layer) had in forward, kept for its second call in backward.

The second call must see the same state as the first, and must leave no trace. So it gets the random generator states,
torch's global settings, the Python attributes and the small tensors that the first call had, and the current ones are
restored afterwards.

The block's autograd graph holds this state until a final backward pass has run. If the state in turn leads to the graph
of this step or an earlier one, every step without such a pass leaks, because Python cannot collect a cycle through
autograd's nodes. So the state holds copies and detached tensors where it can.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._copies import Contents, Copier
from ._graph import settings
from ._rerun_checks import is_plain
from ._snapshot import Snapshot, is_record, random_states
from ._tensors import geometry_of
from ._torch.dynamo import autocast_like_now
from ._torch.flags import attention_settings
from ._torch.modules import forward_hooks_of, is_sharded, sharded_parameters
from ._torch.nodes import GradientHooks
from ._torch.tensors import is_leaf, keeping_version, version_of
from ._variables import Variable, entries, reach_of

#: A block's buffers and other tensors below this many bytes, such as batch norm statistics, are copied before each
#: forward call, so that the second call in backward can start from the same values.
_SMALL = 1 << 20
#: A list with more members than this is likely a log, and searching it before each call would take longer with every
#: step. The second call gets the list with the same members, but changes within those members are not undone.
_LONGEST_LIST = 512
_SETTINGS = [*settings.ALL, *attention_settings()]

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _OldArguments:
    """The positional and keyword arguments of a call, as they were when the call began.

    The program may later put results of the call into an argument, such as a cache. So we keep copies of the containers
    and objects among the arguments, and only weak references to the originals.
    """

    def __init__(self, arguments: _Arguments) -> None:
        copier = Copier()
        self._copy = copier.copy(arguments)
        pairs = copier.copied.values()
        #: Maps the id of each copy to its original, if the original's class allows weak references.
        self._originals = {id(made): weakref.ref(found) for found, made in pairs if type(found).__weakrefoffset__}
        #: The tensors among the arguments, and the state of the objects that could not be copied.
        self.uncopied = Snapshot((), copier.shared)
        self.modules = _modules_among(copier.shared)

    def for_call(self, stack: contextlib.ExitStack) -> _Arguments:
        """Return the arguments for one more call. `stack` undoes what that call changes in the program's objects."""
        # An object that the program still has may be compared by identity, so pass the object itself.
        alive = {key: found for key, reference in self._originals.items() if (found := reference()) is not None}
        for found in alive.values():
            stack.callback(Contents.of(found).put_into, found)
        _restore_for_now(self.uncopied, stack)
        arguments: _Arguments = Copier(targets=alive).copy(self._copy)
        return arguments


class ForwardState:
    """The state of `module`, of its arguments and of torch, saved just before the module is called."""

    def __init__(self, module: nn.Module, arguments: _Arguments) -> None:
        self._module, self._arguments = module, _OldArguments(arguments)
        # The call may update a module among its arguments, such as a shared batch norm. But leave out the module's own
        # ancestors, since saving the whole model for each block would be slow.
        borrowed = [each for each in self._arguments.modules if module not in each.modules()]
        self._own, self._variables = _saved_state([module, *borrowed])
        #: True if FSDP gathers the weights of the module or of a part of it.
        self.is_sharded = any(map(is_sharded, module.modules()))
        #: The module's parameters, buffers and other tensors, and the tensors among the arguments.
        self.tensors = [*self._own.tensors, *self._arguments.uncopied.tensors]
        self._rewind_generators = random_states()
        self._settings = [read() for read, _ in _SETTINGS]
        devices = {"cpu", *(tensor.device.type for tensor in self.tensors)} - {"meta"}
        self._autocasts = [autocast_like_now(device) for device in devices]
        self._copied = {id(each) for each in self._own.tensors if _is_small_buffer(each)}
        #: Each tensor with a storage, and the data that it should have in the second call: a copy, or else an alias.
        self._data = [
            (tensor, tensor.detach().clone() if id(tensor) in self._copied else tensor.data)
            for tensor in self.tensors
            if is_plain(tensor)
        ]
        # The call may not read the tensors of a borrowed module at all, so a change to them is no error by itself.
        unwatched = self._copied.union(*(map(id, [*each.parameters(), *each.buffers()]) for each in borrowed))
        read = (each for each in self.tensors if id(each) not in unwatched and not each.is_inference())
        self._versions = [(tensor, version_of(tensor)) for tensor in read]
        self._trained = [(each, each.requires_grad) for each in self.tensors if isinstance(each, nn.Parameter)]

    def forget_logs(self) -> None:
        """Free the copies of the tensors in a list that the first call has added to. Call this when it has returned.

        Otherwise each step would need more memory than the one before. Buffers, and tensors that have been written in
        place, keep their copies, since the second call may write to them.
        """
        if logs := self._own.logs():
            logged = (each for each in _snapshot_of((), logs).tensors if id(each) in self._copied)
            unwritten = {id(each) for each in logged if version_of(each) == 0} - set(map(id, self._module.buffers()))
            self._data = [(tensor, data) for tensor, data in self._data if id(tensor) not in unwritten]

    def changed_tensor(self) -> Tensor | None:
        """Return a tensor that has been modified in place since the state was saved, and of which there is no copy."""
        return next((tensor for tensor, version in self._versions if version_of(tensor) != version), None)

    @contextlib.contextmanager
    def restored(self, *, is_last: bool) -> Iterator[_Arguments]:
        """Put the saved state in place for the body of a `with` statement, and then undo what that body changes.

        The statement gets the arguments for the call. `is_last` means that no further call will follow, so the body
        may write to the saved copies of buffers.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(random_states())
            self._rewind_generators()
            stack.callback(_write_settings, [read() for read, _ in _SETTINGS])
            _write_settings(self._settings)
            _restore_for_now(self._own, stack)
            arguments = self._arguments.for_call(stack)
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
                stack.callback(_set_trained, parameter, parameter.requires_grad)
                _set_trained(parameter, was_trained)
            for tensor in self.tensors:
                if tensor.requires_grad:  # a hook that both calls add would run twice
                    stack.callback(GradientHooks(tensor).restore)
            for context in (torch.inference_mode(False), torch.enable_grad(), *self._autocasts):
                stack.enter_context(context)  # type: ignore[arg-type]
            yield arguments


def _saved_state(modules: list[nn.Module]) -> tuple[Snapshot, list[Variable]]:
    """Save the state of `modules`, and of the objects and variables that their hooks use, since hooks run twice too."""
    reaches = [reach_of(hook) for part in _parts_of(modules) for hook in forward_hooks_of(part)]
    named = [each for objects, _ in reaches for each in objects]
    variables = [variable for _, found in reaches for variable in found]
    # A hook's object may hold a metric, which is a module that the hook updates. It may also hold the whole model,
    # which would be slow to save for each block. So take only those of its modules that have no weights.
    held = _modules_among(_snapshot_of((), named).not_entered)
    updated = [each for each in held if any(each is other for other in named) or not list(each.parameters())]
    parts = _parts_of([*modules, *updated])
    snapshot = _snapshot_of(parts, named)
    return _without_graphs(parts, named, variables) if _has_graph(snapshot) else (snapshot, variables)


def _without_graphs(
    parts: list[nn.Module], named: list[object], variables: list[Variable]
) -> tuple[Snapshot, list[Variable]]:
    """Return a snapshot of `parts` and `named`, and the values of `variables`, with every tensor detached.

    An attribute or a variable may hold a result, perhaps one of the previous step. We assign a detached copy to it
    just while the snapshot is taken, and then put the original back.
    """
    owners = [*parts, *(each for each in named if is_record(each) and type(each).__dictoffset__)]
    places = [*variables, *(entry for owner in owners for entry in entries(vars(owner)))]
    copier = Copier(_detached)
    with contextlib.ExitStack() as stack:
        for value, _, write in places:
            if _has_graph(_snapshot_of((), [value])):
                stack.callback(write, value)
                write(copier.copy(value))
        now = [variable._replace(value=variable.read()) for variable in variables]
        copies = {id(old.value): new.value for old, new in zip(variables, now, strict=True)}
        snapshot = _snapshot_of(parts, [copies.get(id(each), each) for each in named])
    # Some containers are in no attribute or variable to which we could assign, such as the arguments of a `partial`.
    snapshot.replace_tensors(_detached)
    return snapshot, now


def _snapshot_of(parts: Sequence[nn.Module], others: Iterable[object]) -> Snapshot:
    return Snapshot(parts, others, [table for part in parts for table in sharded_parameters(part)], _LONGEST_LIST)


def _parts_of(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(part for module in modules for part in module.modules()))


def _modules_among(objects: Iterable[Any]) -> list[nn.Module]:
    return [each for each in objects if issubclass(type(each), nn.Module)]


def _has_graph(snapshot: Snapshot) -> bool:
    return not all(map(is_leaf, snapshot.tensors))


def _detached(tensor: Tensor) -> Tensor:
    if is_leaf(tensor):
        return tensor
    alias = tensor.detach().requires_grad_()
    vars(alias).update(vars(tensor))
    return alias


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


def _set_trained(parameter: Tensor, is_trained: bool) -> None:
    if parameter.requires_grad != is_trained:
        parameter.requires_grad_(is_trained)
