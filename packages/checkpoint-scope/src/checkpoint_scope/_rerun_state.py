"""The state that a block (a submodule such as one layer) had in forward, kept for its second call in backward.

The second call must see the same state as the first, and must leave no trace. So it gets the random generator states,
the autocast state, the Python attributes and the small tensors that the first call had, and the current ones are
restored afterwards.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ._rerun_checks import is_plain
from ._snapshot import Snapshot, random_states
from ._torch.dynamo import autocast_like_now
from ._torch.modules import forward_hooks_of
from ._torch.tensors import gradient_hooks_of, keeping_version, version_of
from ._variables import reach_of

#: A block's buffers and other tensors below this many bytes, such as batch norm statistics, are copied before each
#: forward call, so that the second call in backward can start from the same values.
_SMALL = 1 << 20


class ForwardState:
    """A record of `module`, of its `arguments` and of torch's global state, made just before the module is called."""

    def __init__(self, module: nn.Module, arguments: object) -> None:
        # The hooks of the submodules also run twice, so record the objects and variables that those hooks refer to.
        parts = list(module.modules())
        reaches = [reach_of(hook) for part in parts for hook in forward_hooks_of(part)]
        named = [each for objects, _ in reaches for each in objects]
        parts += [part for each in named if issubclass(type(each), nn.Module) for part in each.modules()]  # type: ignore[attr-defined]
        self._variables = [variable for _, variables in reaches for variable in variables]
        self._snapshots = [Snapshot(dict.fromkeys(parts), named), Snapshot((), [arguments])]
        own, given = (snapshot.tensors for snapshot in self._snapshots)
        #: The module's parameters, buffers and other tensors, and the tensors among the arguments.
        self.tensors = [*own, *given]
        self._rewind_generators = random_states()
        devices = {"cpu", *(tensor.device.type for tensor in self.tensors)} - {"meta"}
        self._autocasts = [autocast_like_now(device) for device in devices]
        small = [each for each in own if type(each) is Tensor and is_plain(each) and each.nbytes < _SMALL]
        self._copies = [(tensor, tensor.detach().clone()) for tensor in small if not tensor.requires_grad]
        copied = {id(tensor) for tensor, _ in self._copies}
        read = (each for each in self.tensors if id(each) not in copied and not each.is_inference())
        self._versions = [(tensor, version_of(tensor)) for tensor in read]
        self._trained = [(parameter, parameter.requires_grad) for parameter in module.parameters()]

    def changed_tensor(self) -> Tensor | None:
        """Return a tensor that has been modified in place since the record was made, and of which there is no copy."""
        return next((tensor for tensor, version in self._versions if version_of(tensor) != version), None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the recorded state in place for the body of a `with` statement, and then undo what that body changes."""
        with contextlib.ExitStack() as stack:
            stack.callback(random_states())
            self._rewind_generators()
            for snapshot in self._snapshots:
                stack.callback(snapshot.again().restore)
                snapshot.restore()
            for value, read, write in self._variables:
                stack.callback(write, read())
                write(value)
            for tensor, copy in self._copies:
                stack.enter_context(keeping_version(tensor))  # a write to the copy would advance the tensor's version
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = copy
            for parameter, was_trained in self._trained:
                if parameter.requires_grad != was_trained:
                    stack.callback(parameter.requires_grad_, not was_trained)
                    parameter.requires_grad_(was_trained)
            stack.callback(_remove_new_hooks, [(each, set(gradient_hooks_of(each))) for each in self.tensors])
            for context in (torch.inference_mode(False), torch.enable_grad(), *self._autocasts):
                stack.enter_context(context)  # type: ignore[arg-type]
            yield


def _remove_new_hooks(before: list[tuple[Tensor, set[int]]]) -> None:
    """Undo each `tensor.register_hook` since `before` was noted. A hook that was added twice would run twice."""
    for tensor, known in before:
        hooks = gradient_hooks_of(tensor)
        for key in hooks.keys() - known:
            del hooks[key]
