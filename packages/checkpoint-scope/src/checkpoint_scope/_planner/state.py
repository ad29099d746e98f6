"""Keeping trials from leaving a trace in parameters, gradients, buffers and random generators."""

import random
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._ops import describe, tensors_in
from .._tensors import PLAIN_TYPES, covers, storage_of
from .._torch import modules
from .._torch.autograd import NO_BACKWARD, backward_id
from .._torch.dispatch import unobserved
from .._torch.dynamo import hidden_from_dynamo
from .._torch.modes import DispatchMode
from .._torch.tensors import identity_of, root_of, version_of
from .flops import flops_of
from .meter import storages_in


def changes_parameters(how: str) -> ValueError:
    return ValueError(
        f"the step changes the parameters: {how}. fit runs the step several times, so it must only run forward and "
        "backward. Leave the optimizer's update out of it"
    )


class State:
    """What the model and the process were like before planning. Making one changes nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.parameters = dict(model.named_parameters())
        for name, tensor in [*self.parameters.items(), *model.named_buffers()]:
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} is not initialised yet. Run the lazy model once before fit")
        self._versions = [version_of(parameter) for parameter in self.parameters.values()]
        self._data = {name: p.data for name, p in self.parameters.items() if type(p) in PLAIN_TYPES}
        self._modules = [_ModuleState(module) for module in model.modules()]
        self._buffers = [(buffer, buffer.data, _backup(buffer)) for buffer in model.buffers()]
        self._generators = _default_generators()
        self._private_generators: set[int] = set()
        #: By the id of a leaf tensor: the leaf, its gradient, and a copy of that if trials might overwrite it.
        self._gradients: dict[int, tuple[weakref.ref[Tensor], Tensor | None, Tensor | None]] = {}
        #: By how many bytes the trials stay under the set of gradients that planning may allocate.
        self.spare = 0

    def lend_gradients(self, has_bucket_views: bool) -> None:
        """Put the gradients aside, and give trials others to accumulate into, as in every step but the first.

        Nobody reads the sums, so all dense parameters of one dtype and device share a single buffer.

        Args:
            has_bucket_views: DDP makes the gradients views of its buckets, so after the first step they must be copied.
                Nothing then counts as spare, also before that step, or the floor would rise with it.
        """
        sparse = {id(p) for m in self._model.modules() if getattr(m, "sparse", None) is True for p in m.parameters()}
        sharing: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for parameter in self.parameters.values():
            gradient = parameter.grad
            if gradient is not None and type(gradient) is Tensor and root_of(gradient) is not gradient:
                # It may be a view of DDP's bucket, which each backward overwrites whatever `.grad` refers to.
                self._gradients[id(parameter)] = weakref.ref(parameter), gradient, _backup(gradient)
                continue
            self.put_gradient_aside(parameter)
            if parameter.requires_grad and storage_of(parameter) is not None and id(parameter) not in sparse:
                dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
                sharing.setdefault((parameter.device, dtype), []).append(parameter)
        for (device, dtype), group in sharing.items():
            scratch = torch.zeros(max(parameter.numel() for parameter in group), dtype=dtype, device=device)
            for member in group:
                part = scratch[: member.numel()].view(member.shape)
                is_dense = covers(member, member.untyped_storage())
                member.grad = (part.as_strided(member.shape, member.stride()) if is_dense else part).detach()
            self.spare += sum(parameter.numel() for parameter in group) * dtype.itemsize - scratch.nbytes
        copies = sum(part.nbytes() for buffer, _, copy in self._buffers if buffer.is_cpu for part in storages_in(copy))
        self.spare = 0 if has_bucket_views else max(0, self.spare - copies)

    def put_gradient_aside(self, leaf: Tensor) -> None:
        known = self._gradients.get(id(leaf))
        if known is None or known[0]() is not leaf:
            self._gradients[id(leaf)] = weakref.ref(leaf), leaf.grad, None
            leaf.grad = None

    def note_generator(self, generator: torch.Generator) -> None:
        """Call this before a generator of the user's own first draws."""
        if identity_of(generator) not in self._private_generators:  # type: ignore[arg-type]
            self._generators.append(partial(generator.set_state, generator.get_state()))
            self._private_generators.add(identity_of(generator))  # type: ignore[arg-type]

    def rewind_generators(self) -> None:
        for rewind in reversed(self._generators):  # where two are for the same generator, the earlier state wins
            rewind()

    def check_parameters(self) -> None:
        """Catches what `Guard` cannot see: assignments, and updates that only a later trial makes."""
        now = dict(self._model.named_parameters())
        for (name, parameter), version in zip(self.parameters.items(), self._versions, strict=True):
            if name in self._data and (now.get(name) is not parameter or not _same_memory(parameter, self._data[name])):
                for module in self._modules:
                    module.restore_parameters()
                for other, data in self._data.items():
                    self.parameters[other].data = data
                raise changes_parameters(f"it replaced {name}")
            if version_of(parameter) != version:
                raise changes_parameters(f"it wrote to {name}, which could not be undone")

    def restore(self) -> None:
        """Can be called again if it was interrupted."""
        for reference, gradient, copy in self._gradients.values():
            if (leaf := reference()) is not None:
                if gradient is not None and copy is not None:
                    gradient.data.copy_(copy)
                leaf.grad = gradient
        for module in self._modules:
            module.restore_buffers()
        for buffer, data, copy in self._buffers:
            if type(buffer) in PLAIN_TYPES:
                buffer.data = data
            _write_back(data, copy)
        self.rewind_generators()


class _ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._buffers, self._parameters = dict(modules.buffers_of(module)), dict(modules.parameters_of(module))

    def restore_parameters(self) -> None:
        modules.parameters_of(self._module).update(self._parameters)

    def restore_buffers(self) -> None:
        buffers = modules.buffers_of(self._module)
        if buffers.keys() != self._buffers.keys() or any(buffers[key] is not self._buffers[key] for key in buffers):
            # A module that replaces a buffer may describe it in other attributes, such as the length of a cache.
            attributes = vars(self._module)
            attributes.update(self._attributes)
            for key in attributes.keys() - self._attributes.keys():
                del attributes[key]
            for key in buffers.keys() - self._buffers.keys():
                del buffers[key]
            buffers.update(self._buffers)


def _same_memory(tensor: Tensor, other: Tensor) -> bool:
    return storage_of(tensor) is storage_of(other)


def _backup(tensor: Tensor) -> Tensor:
    """On the host where that is possible, since the accelerator is short of memory."""
    on_host = type(tensor) in PLAIN_TYPES and not tensor.is_meta
    return tensor.detach().to("cpu", copy=True) if on_host else tensor.detach().clone()


def _write_back(data: Tensor, copy: Tensor) -> None:
    # Nothing can write a tensor made by `expand`, as position ids often are. Other buffers may be mapped read-only.
    if storage_of(data) is None or data.is_meta or not torch.equal(data.cpu(), copy):
        with torch.inference_mode(data.is_inference()):
            (data if data.shape == copy.shape else data.resize_(copy.shape)).copy_(copy)


def _default_generators() -> list[Callable[[], object]]:
    """For each generator, a function that gives it back its present state."""
    rewinds: list[Callable[[], object]] = [
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(random.setstate, random.getstate()),
    ]
    if (numpy := sys.modules.get("numpy")) is not None:
        rewinds.append(partial(numpy.random.set_state, numpy.random.get_state()))
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            rewinds.append(partial(backend.set_rng_state_all, backend.get_rng_state_all()))
    if torch.backends.mps.is_available():
        rewinds.append(partial(torch.mps.set_rng_state, torch.mps.get_rng_state()))
    return rewinds


class Guard(DispatchMode):
    """Sees every op of the first trial. It stops a write to a parameter before it happens, and finds the tensors and
    generators outside the model that the step would change.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state
        self._storages = [(name, storage) for name, p in state.parameters.items() for storage in storages_in(p)]
        self._names = {id(storage): name for name, storage in self._storages}
        self.saw_backward = False
        self.forward_flops = 0

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        op, kwargs = describe(func), kwargs or {}
        if op.writes and op.is_aten:  # collectives count as writing all their arguments, also those they only send
            for storage in storages_in(op.written(args, kwargs)):
                if id(storage) in self._names:
                    raise changes_parameters(f"{op} writes to {self._names[id(storage)]}")
        if op.is_random and (generator := op.argument(op.position("generator"), args, kwargs)) is not None:
            with unobserved():
                self._state.note_generator(generator)
        if backward_id() != NO_BACKWARD:
            self.saw_backward = True
            return op.call(*args, **kwargs)
        for tensor in tensors_in(args):
            if tensor.requires_grad and root_of(tensor) is tensor and tensor.is_leaf:
                self._state.put_gradient_aside(tensor)
        result = op.call(*args, **kwargs)
        self.forward_flops += flops_of(op, args, result)
        return result
