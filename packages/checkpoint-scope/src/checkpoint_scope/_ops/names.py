"""Lists of ATen ops, by name, for the facts that an op's schema and tags do not give."""

import re


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = _names(
    "mm addmm addmm_ bmm baddbmm baddbmm_ addbmm addbmm_ mv addmv addmv_ dot _addmm_activation _trilinear _int_mm "
    "_scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm mkldnn_linear linear"
)
#: Maps custom ops of other libraries to the ATen op that they imitate in plain torch code.
STAND_INS = {"transformers::grouped_mm_fallback": "_grouped_mm"}
CONVOLUTIONS = _names("convolution _convolution convolution_overrideable conv_tbc mkldnn_convolution cudnn_convolution")
ATTENTIONS = _names(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention _flash_attention_forward "
    "_scaled_dot_product_efficient_attention _efficient_attention_forward _scaled_dot_product_cudnn_attention "
    "_cudnn_attention_forward _scaled_dot_product_fused_attention_overrideable "
    "_scaled_dot_product_attention_math_for_mps"
)

#: Common ops whose kernel does not depend on a backend flag such as TF32. Ops tagged as pointwise need no entry.
OWN_KERNELS = _names(
    "_to_copy copy_ cat stack mean sum amax native_layer_norm _softmax _log_softmax embedding empty bernoulli_ "
    "native_dropout fill_ zero_ uniform_ normal_"
)
#: Matches the names of ops whose kernels may make conjugate views and pass them to other ops.
CALLS_OPS = re.compile("linalg|cholesky|lu_|ormqr|geqrf|_solve|fft|conv|trilinear|_backward|sparse")
#: Ops whose kernels call other ops that autocast affects. Each maps to the public ops that are implemented with it.
OBEY_AUTOCAST: dict[str, tuple[str, ...]] = {
    "_trilinear": ("aten::bilinear",),
    "affine_grid_generator": (),
    "linalg_matrix_exp": (),
    "linalg_pinv": (),
    "linalg_polar": (),
}
#: Ops that return a view although their schema does not say so (upstream:schemas-omit-writes-and-aliases).
UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")
#: Batch norm ops. In training mode they update the running statistics in arguments 3 and 4, which most of their schemas
#: do not declare. In that mode their results do not depend on those statistics.
BATCH_NORMS = _names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _batch_norm_with_update"
)
#: Ops that write arguments although their schema does not say so, each with the positions of those arguments
#: (pytorch/pytorch#136784, and upstream:schemas-omit-writes-and-aliases).
UNDECLARED_WRITES = {
    "batch_norm_update_stats": (1, 2),
    "batch_norm_gather_stats": (3, 4),
    "batch_norm_gather_stats_with_counts": (3, 4),
    "rrelu_with_noise": (1,),
    "rrelu_with_noise_": (1,),
}
#: Ops that are never recomputed, because their results have hidden state, no memory, or bytes that are left unwritten.
UNREPEATABLE = _names(
    "_cudnn_rnn miopen_rnn _lstm_mps _cudnn_init_dropout_state _ctc_loss _cudnn_ctc_loss "
    "miopen_ctc_loss _efficientzerotensor _pin_memory linalg_lstsq"
)
#: Ops whose first result can be recomputed. Their other results are tables of indices with bytes that stay unwritten.
EMBEDDING_BAGS = _names("_embedding_bag _embedding_bag_forward_only")
#: Fused recurrent layers, each with the position of the result that is a workspace for its backward kernel. Parts of
#: the workspace stay unwritten, so it cannot be hashed. A changed input is still detected, through the hashes of the
#: op's other results, which autograd saves too.
WORKSPACES = {"mkldnn_rnn_layer": 3}
#: Ops that are nondeterministic on an accelerator, because they use atomics or race to write the same element.
RACY_ON_ACCELERATORS = _names(
    "index_add index_copy index_reduce scatter scatter_add scatter_reduce cumsum bincount histc median nanmedian "
    "cumprod logcumsumexp kthvalue max_unpool2d max_unpool3d nll_loss2d_forward"
)
#: Ops that are nondeterministic on the CPU too, if the tensors are large enough to be split among threads.
RACY = _names("index_put _index_put_impl _unsafe_index_put put")
#: In-place ops that set every element of their target without reading it.
OVERWRITES = _names("copy_ fill_ zero_ bernoulli_ normal_ uniform_ random_ exponential_ cauchy_ log_normal_ geometric_")
#: Ops that allocate memory and leave it uninitialised.
UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
#: Ops that programs often use to prepare memory which a custom kernel then writes through a raw pointer.
PREPARE_MEMORY = _names("zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full clone zero_ fill_")
#: Ops that allocate a tensor and fill it. Each maps to the in-place op that does the same filling, and to the position
#: of the fill value among its own arguments. We record the in-place op instead, for two reasons. Recomputing
#: `zeros_like(x)` then does not need `x`. And `rand`, which takes no generator, becomes `uniform_`, which does.
FILLS: dict[str, tuple[str, int | None]] = {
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
