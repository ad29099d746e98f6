"""What recording needs to know about an op, worked out once from its schema and from lists of exceptions."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _compat

#: Why a tensor is stored. The report shows these words.
NOT_ATEN = "made by a custom op or a collective"
NOT_REPEATABLE = "made by an op that may not repeat bit for bit"
WOULD_SYNCHRONISE = "recomputing it would wait for the device"
TUNED = "made by a convolution under cudnn.benchmark, which may choose another algorithm in backward"
SIDE_EFFECTS = "made by an op with side effects"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = _names(
    "mm addmm addmm_ bmm baddbmm baddbmm_ addbmm addbmm_ mv addmv addmv_ dot _addmm_activation _trilinear _int_mm "
    "_scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm mkldnn_linear linear"
)
CONVOLUTIONS = _names("convolution _convolution convolution_overrideable conv_tbc mkldnn_convolution cudnn_convolution")
ATTENTIONS = _names(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention _flash_attention_forward "
    "_scaled_dot_product_efficient_attention _efficient_attention_forward _scaled_dot_product_cudnn_attention "
    "_cudnn_attention_forward _scaled_dot_product_fused_attention_overrideable "
    "_scaled_dot_product_attention_math_for_mps"
)

#: Their kernels may pass conjugate views to other ops.
_CALLS_OPS = re.compile("linalg|cholesky|lu_|ormqr|geqrf|_solve|fft|conv|trilinear|_backward|sparse")
#: These return an alias without declaring it.
_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")
#: In training these update arguments 3 and 4, mostly without declaring it, and their results do not depend on them.
_BATCH_NORMS = _names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _batch_norm_with_update"
)
_UNDECLARED_WRITES = {
    "batch_norm_update_stats": (1, 2),
    "batch_norm_gather_stats": (3, 4),
    "batch_norm_gather_stats_with_counts": (3, 4),
    "rrelu_with_noise": (1,),
    "rrelu_with_noise_": (1,),
}
#: Their results have hidden state, no memory, or bytes that the op leaves unwritten.
_UNREPEATABLE = _names(
    "_cudnn_rnn miopen_rnn mkldnn_rnn_layer _lstm_mps _cudnn_init_dropout_state _ctc_loss _cudnn_ctc_loss "
    "miopen_ctc_loss _embedding_bag _embedding_bag_forward_only _efficientzerotensor _pin_memory linalg_lstsq"
)
#: On an accelerator these use atomics, or let any of several writes to one element win.
_RACY_ON_ACCELERATORS = _names(
    "index_add index_copy index_reduce scatter scatter_add scatter_reduce cumsum bincount histc median nanmedian "
    "cumprod logcumsumexp kthvalue max_unpool2d max_unpool3d nll_loss2d_forward"
)
#: These race on the CPU too, once there is enough work for several threads.
_RACY = _names("index_put _index_put_impl _unsafe_index_put put")
_SERIAL_ELEMENTS = 1024
#: In-place ops that set every element of their target without reading it.
_OVERWRITES = _names(
    "copy_ fill_ zero_ bernoulli_ normal_ uniform_ random_ exponential_ cauchy_ log_normal_ geometric_"
)
_UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
#: What programs use to make the buffer that a kernel then fills by pointer.
_BUFFER_MAKERS = _names("zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full clone zero_ fill_")
#: Ops that are an allocation and a fill, with the fill and the position of its value. Recording the fill spares
#: recomputing a tensor that only lent its shape, and lets the random ones draw from a private generator.
_FILLS: dict[str, tuple[str, int | None]] = {
    "zeros_like": ("zero_", None),
    "new_zeros": ("zero_", None),
    "ones_like": ("fill_", None),
    "new_ones": ("fill_", None),
    "full_like": ("fill_", 1),
    "new_full": ("fill_", 2),
    "rand": ("uniform_", None),
    "rand_like": ("uniform_", None),
    "randn": ("normal_", None),
    "randn_like": ("normal_", None),
}


class Op:
    """Facts about one overload. Get one from `describe`."""

    def __init__(self, func: Any) -> None:
        self.func = func
        schema = _compat.schema_of(func) if isinstance(func, _compat.OpOverload) else None
        namespace, _, name = schema.name.partition("::") if schema else ("", "", "")
        arguments, returns, tags = (schema.arguments, schema.returns, func.tags) if schema else ([], [], [])
        #: FSDP2 fills a weight with this op, and frees the weight again after the owner's forward.
        self.gathers = name == "split_with_sizes_copy"
        self.is_aten = namespace == "aten"
        if not self.is_aten:
            name = ""
        self.name = name
        self.signature = {argument.name: str(argument.type) for argument in arguments}
        self._argument_names = list(self.signature)

        declared = [i for i, a in enumerate(arguments) if a.alias_info is not None and a.alias_info.is_write]
        #: Positions of the arguments that the op may write. Collectives declare none, nor need an op without results.
        self.writes: Sequence[int] = sorted({*declared, *_UNDECLARED_WRITES.get(name, ())})
        if namespace == "c10d" or not (self.is_aten or returns or declared or namespace == "profiler"):
            self.writes = range(len(arguments))
        elif name == "record_stream":
            self.writes = ()
        self.is_batch_norm = name in _BATCH_NORMS and "running_mean" in self._argument_names and len(declared) < 3
        if self.is_batch_norm:
            self.writes = (3, 4)
        #: Changes the shape or strides of its target and none of the data.
        self.reshapes = torch.Tag.inplace_view in tags and not name.startswith(("set", "resize"))
        self.overwrites = name in _OVERWRITES or any(arguments[i].is_out for i in declared)

        returns_tensors = any("Tensor" in str(r.type) for r in returns)
        is_view = name in _UNDECLARED_VIEWS or (self.is_aten and all(r.alias_info is not None for r in returns))
        #: Neither makes nor changes data.
        self.is_inert = schema is not None and not self.writes and (is_view or not returns_tensors)
        self.call: Callable[..., Any] = _compat.kernel_of(func) if self.is_aten else func
        if schema is not None and (not self.is_aten or (self.writes and not returns) or _CALLS_OPS.search(name)):
            self.call = _compat.with_keys_restored(self.call, for_writes=bool(declared) and not returns)
        if schema is not None:
            self.call = _compat.whole_if_composite(func, self.call)
        self.is_uninitialised = name in _UNINITIALISED
        self.makes_buffer = name in _BUFFER_MAKERS
        self.is_random = torch.Tag.nondeterministic_seeded in tags or "generator" in self._argument_names
        self.uses_libraries = torch.Tag.pointwise not in tags
        self.fill = _FILLS.get(name) if not self.writes and "names" not in self._argument_names else None
        #: How many results may be dropped. The others hold seeds and padding that a replay does not reproduce.
        self.droppable = 1 if name in ATTENTIONS and "cpu" not in name else 3 if self.is_batch_norm else 1 << 30

        #: Why the op's results are always stored, if they are.
        self.refusal: str | None = None
        if name in _UNREPEATABLE or torch.Tag.nondeterministic_bitwise in tags:
            self.refusal = NOT_REPEATABLE
        elif self.writes and not self.is_batch_norm:
            target = arguments[self.writes[0]]
            only_writes = len(self.writes) == 1 and len(returns) <= 1 and all(r.alias_info for r in returns)
            if not only_writes or str(target.type) != "Tensor" or torch.Tag.inplace_view in tags:
                self.refusal = SIDE_EFFECTS
        self._races = name.rstrip("_") in _RACY
        self._races_on_accelerators = self._races or name.rstrip("_") in _RACY_ON_ACCELERATORS
        self._sized_by_data = torch.Tag.dynamic_output_shape in tags
        #: Whether `refusal_for` has anything to look at.
        by_name = name in CONVOLUTIONS or name in ("_to_copy", "copy_")
        self.depends_on_device = self._races_on_accelerators or self._sized_by_data or by_name
        special = self.writes or self.is_random or self.is_uninitialised or self.fill or self.makes_buffer
        exotic = not self.is_aten or re.search("quant|nested|jagged", name)
        #: One new ordinary tensor as a pure function of the arguments, as most ops are.
        self.is_simple = not (special or exotic) and [str(r.type) for r in returns] == ["Tensor"]

    def __str__(self) -> str:
        return str(self.func)

    def position(self, name: str) -> int | None:
        return self._argument_names.index(name) if name in self._argument_names else None

    def argument(self, position: int | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The value passed for the schema's argument at `position`; None if there is none."""
        if position is None:
            return None
        return args[position] if position < len(args) else kwargs.get(self._argument_names[position])

    def place(self, position: int, args: Sequence[Any]) -> int | str:
        """The index in `args`, or else the keyword, under which an argument is passed."""
        return position if position < len(args) else self._argument_names[position]

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The tensors that this call writes."""
        if self.is_batch_norm and self.argument(self.position("training"), args, kwargs) is False:
            return []
        return list(tensors_in([self.argument(position, args, kwargs) for position in self.writes]))

    def refusal_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """Why this call's results are stored, given where its arguments live."""
        tensors = list(tensors_in(args))
        if self.name in ("_to_copy", "copy_"):
            devices = {tensor.device for tensor in tensors} | {kwargs.get("device") or tensors[0].device}
            return WOULD_SYNCHRONISE if len(devices) > 1 else None
        if self.name in CONVOLUTIONS:
            transposed = self.argument(self.position("transposed"), args, kwargs)
            return _cudnn_refusal(transposed) if tensors[0].is_cuda else None
        if all(tensor.is_cpu for tensor in tensors):
            parallel = self._races and torch.get_num_threads() > 1
            return NOT_REPEATABLE if parallel and max(t.numel() for t in tensors) > _SERIAL_ELEMENTS else None
        if self._races_on_accelerators:
            return NOT_REPEATABLE
        by_position = self.name == "index" and all(t.dtype not in (torch.bool, torch.uint8) for t in tensors[1:])
        return None if by_position and len({t.device for t in tensors}) == 1 else WOULD_SYNCHRONISE

    def as_fill(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple["Op", list[Any], dict[str, Any]]:
        """The in-place op, with a gap for its target, that gives an empty tensor the value of this op's result."""
        assert self.fill is not None
        name, position = self.fill
        if name == "fill_":
            return describe(torch.ops.aten.fill_.Scalar), [None, 1 if position is None else args[position]], {}
        return describe(getattr(torch.ops.aten, name).default), [None], {}


def _cudnn_refusal(transposed: bool) -> str | None:
    cudnn = torch.backends.cudnn
    if not cudnn.enabled:
        return None
    if cudnn.benchmark:  # each thread times the algorithms for itself, and backward has its own threads
        return TUNED
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return NOT_REPEATABLE if transposed and not deterministic else None


def tensors_in(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, (list, tuple)):
        for item in nest:
            yield from tensors_in(item)


#: By id, since an overload hashes in Python. Each Op keeps its overload, and so its id, alive.
KNOWN: dict[int, Op] = {}


def describe(func: Any) -> Op:
    return KNOWN.get(id(func)) or KNOWN.setdefault(id(func), Op(func))
