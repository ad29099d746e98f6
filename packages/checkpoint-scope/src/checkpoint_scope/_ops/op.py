"""The facts that recording needs about an op, derived once from its schema, its tags and the lists in names.py."""

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _reasons
from .._torch import autocast, dispatch
from .._torch.bindings import BINDINGS
from . import names


class Op:
    """Facts about one op overload, or about a higher-order op such as `cond`. Call `describe` to get an instance."""

    def __init__(self, func: Any) -> None:
        self.func = func
        self.label = str(func)
        self._schema = schema = dispatch.schema_of(func) if isinstance(func, dispatch.OpOverload) else None
        namespace, _, name = schema.name.partition("::") if schema else ("", "", "")
        self._namespace: str = namespace
        self._arguments: list[Any] = schema.arguments if schema else []
        self._returns: list[Any] = schema.returns if schema else []
        self._tags: list[Any] = func.tags if schema else []
        self.is_aten = self._namespace == "aten"
        #: The op's name, without namespace and overload. It is empty for a custom op, so that the lists in names.py
        #: never match one by accident. The exception is an op in `names.STAND_INS`, which gets the ATen op's name.
        self.name: str = name if self.is_aten else names.STAND_INS.get(f"{namespace}::{name}", "")
        #: True for the op with which FSDP2 copies a gathered weight into place. FSDP2 frees that weight again after the
        #: module's forward.
        self.gathers = name == "split_with_sizes_copy"
        self.signature = {argument.name: str(argument.type) for argument in self._arguments}
        self._argument_names = list(self.signature)
        self._learn_arguments()
        self._learn_writes()
        self._learn_results()
        self._learn_repeatability()
        #: The function that runs the op, both from within our dispatch mode and during recomputation.
        self.call = self._choose_call()
        is_custom = not self.is_aten and schema is not None and not self.is_inert
        #: True if the op's kernel may call other ops that autocast affects.
        self.obeys_autocast = is_custom or self.name in names.OBEY_AUTOCAST
        self.is_collective = "c10d" in self._namespace
        self._under_autocast: dict[autocast.State, Op] = {(): self}

    def _learn_arguments(self) -> None:
        kinds = [str(argument.type) for argument in self._arguments]
        places = [i for i, kind in enumerate(kinds) if "Tensor" in kind]
        is_flat = all(kinds[i] in ("Tensor", "Optional[Tensor]") and not self._arguments[i].kwarg_only for i in places)
        #: `tensor_places[len(args)]` lists the indices in `args` that can hold a tensor. The attribute is None if the
        #: op also takes tensors in lists or by keyword.
        self.tensor_places: list[tuple[int, ...]] | None = None
        if self.is_aten and is_flat:
            self.tensor_places = [tuple(i for i in places if i < count) for count in range(len(kinds) + 1)]

    def _learn_writes(self) -> None:
        name, arguments = self.name, self._arguments
        self._declared = [i for i, a in enumerate(arguments) if a.alias_info is not None and a.alias_info.is_write]
        has_statistics = "running_mean" in self._argument_names and len(self._declared) < 3
        self.is_batch_norm = name in names.BATCH_NORMS and has_statistics
        # A custom op that returns nothing must exist for its side effects. So assume that it writes its arguments, even
        # though its schema declares no write.
        is_silent = not (self.is_aten or self._returns or self._declared or self._namespace == "profiler")
        #: The positions, in the schema, of the arguments that the op may write in place.
        self.writes: Sequence[int] = sorted({*self._declared, *names.UNDECLARED_WRITES.get(name, ())})
        if self.is_batch_norm:
            self.writes = (3, 4)
        elif is_silent or self._namespace == "c10d":  # collective ops write without declaring it
            self.writes = range(len(arguments))
        elif name == "record_stream":
            self.writes = ()
        #: True if the op changes a tensor's shape or strides in place and leaves its data alone, as `t_` does.
        self.reshapes = torch.Tag.inplace_view in self._tags and not name.startswith(("set", "resize"))
        #: True if the op sets every element of its target without reading it, as `fill_` and `out=` ops do.
        self.overwrites = name in names.OVERWRITES or any(arguments[i].is_out for i in self._declared)

    def _learn_results(self) -> None:
        name, returns = self.name, self._returns
        returns_tensors = any("Tensor" in str(r.type) for r in returns)
        is_view = name in names.UNDECLARED_VIEWS or (self.is_aten and all(r.alias_info is not None for r in returns))
        #: True if the op neither makes nor changes tensor data, as for a view op. Such an op need not be recorded.
        self.is_inert = self._schema is not None and not self.writes and (is_view or not returns_tensors)
        #: True for `detach`, whose result shares the input's version counter but does not keep the input alive.
        self.detaches = name == "detach"
        self.is_uninitialised = name in names.UNINITIALISED
        self.prepares_memory = name in names.PREPARE_MEMORY
        is_seeded = torch.Tag.nondeterministic_seeded in self._tags and name not in names.WORKSPACES
        self.is_random = is_seeded or "generator" in self._argument_names
        self.fill = names.FILLS.get(name) if not self.writes and "names" not in self._argument_names else None
        #: How many of the op's results, counted from the first, may be recomputed. The remaining ones hold random seeds
        #: or padding, which running the op again would not reproduce.
        self.droppable = 3 if self.is_batch_norm else 1 << 30
        if name in names.EMBEDDING_BAGS or (name in names.ATTENTIONS and "cpu" not in name):
            self.droppable = 1
        self.workspace = names.WORKSPACES.get(name)
        #: True if some bytes of a result stay unwritten, so that its hash differs from call to call.
        self.leaves_garbage = name in names.EMBEDDING_BAGS or name in names.WORKSPACES
        special = self.writes or self.is_random or self.is_uninitialised or self.fill or self.prepares_memory
        exotic = not self.is_aten or re.search("quant|nested|jagged", name)
        #: True if the op is a pure function that returns one new ordinary tensor, as most ops are.
        self.is_simple = not (special or exotic) and [str(r.type) for r in returns] == ["Tensor"]

    def _learn_repeatability(self) -> None:
        name, tags = self.name, self._tags
        #: Which global backend flags, such as TF32, can change the op's kernel. 0: none, 1: those of matmuls, 2: all.
        self.flags = (
            0 if torch.Tag.pointwise in tags or name in names.OWN_KERNELS else 1 if name in names.MATMULS else 2
        )
        #: The reason why the op's results can never be recomputed, or None if they can.
        self.refusal: str | None = None
        if name in names.UNREPEATABLE or torch.Tag.nondeterministic_bitwise in tags:
            self.refusal = _reasons.NOT_REPEATABLE
        elif self.writes and not self.is_batch_norm and not self._only_writes_one_tensor():
            self.refusal = _reasons.SIDE_EFFECTS
        self.races = name.rstrip("_") in names.RACY
        self.races_on_accelerators = self.races or name.rstrip("_") in names.RACY_ON_ACCELERATORS
        by_name = name in names.CONVOLUTIONS or name in names.WORKSPACES or name in ("_to_copy", "copy_")
        #: True if it depends on the device whether a call can be recomputed. `refusal_on_device` then decides.
        self.depends_on_device = self.races_on_accelerators or torch.Tag.dynamic_output_shape in tags or by_name

    def _only_writes_one_tensor(self) -> bool:
        """Return whether the op's only effect is to change the data of one tensor."""
        makes_nothing = len(self._returns) <= 1 and all(r.alias_info for r in self._returns)
        one_tensor = len(self.writes) == 1 and str(self._arguments[self.writes[0]].type) == "Tensor"
        return makes_nothing and one_tensor and torch.Tag.inplace_view not in self._tags

    def _choose_call(self) -> Callable[..., Any]:
        call: Callable[..., Any] = dispatch.kernel_of(self.func) if self.is_aten else self.func
        if self._schema is None:
            return call
        call = BINDINGS.get(self.label, call)
        if not self.is_aten or (self.writes and not self._returns) or names.CALLS_OPS.search(self.name):
            call = dispatch.with_keys_restored(call, for_writes=bool(self._declared) and not self._returns)
        return dispatch.whole_if_composite(self.func, call)

    def under_autocast(self, kwargs: Mapping[str, Any]) -> "Op":
        """Return this op, or a copy whose `call` turns autocast back on if the op's kernel needs it.

        torch turns autocast off while a dispatch mode handles an op. Call this method from within the mode.
        """
        state = autocast.state_in_kernel([self.func.name(), *names.OBEY_AUTOCAST.get(self.name, ())])
        if state and self.name == "linalg_pinv" and autocast.comes_from_pinverse(kwargs):
            state = autocast.state_in_kernel(["aten::pinverse"])
        if state not in self._under_autocast:
            variant = copy.copy(self)
            variant.call = autocast.under(state, self.call)
            # Never recompute this call. If another dispatch mode were on only during backward, it would hide autocast
            # from the kernel, and the result would differ.
            if self.is_aten:
                variant.refusal = _reasons.AUTOCAST_INSIDE
            self._under_autocast[state] = variant
        return self._under_autocast[state]

    @functools.cached_property
    def with_gradients(self) -> "Op":
        """A copy of this `Op` that runs with gradients on. oneDNN's recurrent layer returns its workspace only then."""
        variant = copy.copy(self)
        variant.call = torch.enable_grad()(self.call)
        return variant

    def __str__(self) -> str:
        return self.label

    def position(self, name: str) -> int | None:
        return self._argument_names.index(name) if name in self._argument_names else None

    def argument(self, position: int | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return what the call passes for the schema's argument at `position`, or None if it passes nothing."""
        if position is None:
            return None
        return args[position] if position < len(args) else kwargs.get(self._argument_names[position])

    def place(self, position: int, args: Sequence[Any]) -> int | str:
        """Return where the call passes the schema's argument at `position`: its index in `args`, or its keyword."""
        return position if position < len(args) else self._argument_names[position]

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the tensors that a call with these arguments writes in place."""
        if self.is_batch_norm and self.argument(self.position("training"), args, kwargs) is False:
            return []
        return list(tensors_in([self.argument(position, args, kwargs) for position in self.writes]))

    def as_fill(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple["Op", list[Any], dict[str, Any]]:
        """Return the in-place op that fills an empty tensor with this op's result, and its args and kwargs.

        The first of the args is None, in place of the tensor to fill.
        """
        assert self.fill is not None
        name, position = self.fill
        if name == "fill_":
            return describe(torch.ops.aten.fill_.Scalar), [None, 1 if position is None else args[position]], {}
        return describe(getattr(torch.ops.aten, name).default), [None], {}


def tensors_in(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, (list, tuple)):
        for item in nest:
            yield from tensors_in(item)


#: The cache of `describe`, keyed by `id(overload)` because hashing an overload would run slow Python code. Each `Op`
#: keeps its overload alive, so an id is never reused.
KNOWN: dict[int, Op] = {}


def describe(func: Any) -> Op:
    return KNOWN.get(id(func)) or KNOWN.setdefault(id(func), Op(func))
