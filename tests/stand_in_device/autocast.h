// Autocast for the commonest ops on CUDA's lists. All other ops keep the types of their arguments.
#pragma once

#include "kernels.h"

// Declared here because ATen/autocast_mode.h includes the header of every op, which would triple the time to build.
namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType);
Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}  // namespace at::autocast

namespace stand_in {

template <bool to_low_precision>
void cast_and_run(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastPrivateUse1);
  auto dtype = to_low_precision ? at::autocast::get_autocast_dtype(kDevice.type()) : c10::kFloat;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kDevice.type()); });
  }
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (auto* name : {"linear", "matmul", "mm", "mv", "bmm", "addmm", "baddbmm", "einsum", "prelu", "conv1d", "conv2d",
                     "conv3d", "convolution", "scaled_dot_product_attention"}) {
    library.impl(name, boxed<cast_and_run<true>>());
  }
  for (auto* name : {"exp", "log", "rsqrt", "pow.Tensor_Scalar", "softplus", "sum", "sum.dim_IntList", "cumsum",
                     "softmax.int", "log_softmax.int", "layer_norm", "group_norm", "nll_loss", "mse_loss", "l1_loss",
                     "binary_cross_entropy_with_logits"}) {
    library.impl(name, boxed<cast_and_run<false>>());
  }
}

}  // namespace stand_in
