// The device's ops. Each runs torch's CPU kernel on the device's memory, so results equal the CPU's bit for bit.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>

#include "generator.h"

namespace stand_in {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

// How often the host would have had to wait for a real device.
std::atomic<int64_t> waits = 0;

bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().is_privateuseone(); }

// Calls `change` on a value, or on each item if it is a list of tensors, and returns the results in the same form.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

void copy_layout(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_like(const Tensor& model, c10::Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  copy_layout(model, tensor);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// While this object lives, the profiler records nothing on this thread. A real device's kernel allocates no CPU tensors
// and calls no CPU ops, so the profiler must not see those of our kernels.
struct Unobserved {
  at::DisableRecordFunctionGuard no_ops;
  c10::DebugInfoGuard no_allocations{std::make_shared<c10::ThreadLocalDebugInfo>()};
  c10::impl::ExcludeDispatchKeyGuard no_autograd{c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// The twins of one op's arguments. A twin is a CPU tensor that shares a device tensor's memory.
class Twins {
 public:
  Tensor to_host(const Tensor& tensor) {
    if (!on_device(tensor)) return tensor;
    c10::Storage storage;
    for (auto& [original, twin] : pairs_) {
      if (original.is_same(tensor)) return twin;
      if (original.is_alias_of(tensor)) storage = twin.storage();
    }
    if (!storage) {
      c10::DataPtr memory(tensor.storage().mutable_data(), c10::kCPU);
      storage = c10::Storage({}, tensor.storage().nbytes(), std::move(memory), c10::GetCPUAllocator(), true);
    }
    return pairs_.emplace_back(tensor, tensor_like(tensor, storage, DispatchKey::CPU)).second;
  }

  // Updates the device tensors whose CPU twins were resized by the kernel, as happens to an `out` argument.
  void copy_back_resized() {
    for (auto& [original, twin] : pairs_) {
      if (twin.storage().data() != original.storage().data()) fill(original.storage(), twin.storage());
      if (twin.sizes() != original.sizes() || twin.strides() != original.strides()) copy_layout(twin, original);
    }
  }

  Tensor to_device(const Tensor& result) {
    for (auto& [original, twin] : pairs_) {
      if (twin.is_same(result)) return original;
      if (twin.is_alias_of(result)) return tensor_like(result, original.storage(), DispatchKey::PrivateUse1);
    }
    c10::Storage storage({}, 0, &CachingAllocator::instance(), true);
    fill(storage, result.storage());
    return tensor_like(result, storage, DispatchKey::PrivateUse1);
  }

 private:
  static void fill(const c10::Storage& device, const c10::Storage& host) {
    device.set_data_ptr_noswap(CachingAllocator::instance().clone(host.data(), host.nbytes()));
    device.set_nbytes(host.nbytes());
  }

  std::vector<std::pair<Tensor, Tensor>> pairs_;
};

// Runs the op's CPU kernel on the arguments as they are. This works for view ops, even on device tensors.
void run_directly(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// Makes a random op draw from a device generator, and then runs it.
void run_seeded(const c10::OperatorHandle& op, Stack* stack) {
  auto position = op.schema().argumentIndexWithName("generator");
  if (position) {
    IValue& argument = torch::jit::peek(*stack, *position, op.schema().arguments().size());
    auto* generator = at::check_generator<Generator>(argument.isNone() ? default_generator() : argument.toGenerator());
    argument = at::detail::createCPUGenerator(generator->next_seed());
    return run_directly(op, stack);
  }
  // An op such as native_dropout takes no generator, so the CPU's default one is borrowed.
  at::Generator borrowed = at::detail::getDefaultCPUGenerator();
  auto restore = c10::make_scope_exit([&, state = borrowed.get_state()] { borrowed.set_state(state); });
  borrowed.set_current_seed(default_generator().get<Generator>()->next_seed());
  run_directly(op, stack);
}

// Returns whether the host needs the device's data to finish the op, as for `item` and `nonzero`.
bool makes_host_wait(const c10::OperatorHandle& op) {
  if (op.schema().name() == "aten::index") return false;  // it waits only for a mask, by calling nonzero
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

void run_on_twins(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  Twins twins;
  waits += makes_host_wait(op);
  {
    Unobserved unobserved;
    for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); ++value) {
      bool on_host = value->isTensor() && value->toTensor().defined() && value->toTensor().is_cpu();
      TORCH_CHECK(!on_host || value->toTensor().dim() == 0, "Expected all tensors to be on the same device, but ",
                  schema.name(), " found at least two devices, ", kDevice, " and cpu!");
      if (value->isDevice()) *value = c10::Device(c10::kCPU);
      *value = map_tensors(*value, [&](const Tensor& tensor) { return twins.to_host(tensor); });
    }
    op.hasTag(at::Tag::nondeterministic_seeded) ? run_seeded(op, stack) : run_directly(op, stack);
  }
  twins.copy_back_resized();
  auto first_result = stack->end() - schema.returns().size();
  Stack host_results(first_result, stack->end());
  for (auto value = first_result; value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& tensor) { return twins.to_device(tensor); });
  }
  Unobserved unobserved;
  host_results.clear();
  twins = {};
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  waits += on_device(source) != on_device(target) && !non_blocking;
  Unobserved unobserved;
  Twins twins;
  twins.to_host(target).copy_(twins.to_host(source));
  return target;
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_generic(sizes, &CachingAllocator::instance(), keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  c10::DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &CachingAllocator::instance(), keys, c10::dtype_or_default(dtype));
}

Tensor& set_to_nothing(Tensor& tensor) { return tensor.set_(empty({0}, tensor.scalar_type(), {}, {}, {}, {})); }

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

// copy_from handles lazily conjugated and negated views. torch would resolve them with a copy, and so recurse forever.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<run_on_twins>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("set_", set_to_nothing);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
  for (auto* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                     "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"}) {
    library.impl(name, boxed<run_directly>());
  }
  library.impl("convolution", boxed<run_on_twins>());
  library.impl("convolution_backward", boxed<run_on_twins>());
  // Some ops, such as native_layer_norm, have both a CPU kernel and a generic one that is made of smaller ops. torch
  // would prefer the generic one to the fallback above, but real devices have a kernel of their own.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    bool generic = has(DispatchKey::CompositeExplicitAutograd) || has(DispatchKey::CompositeImplicitAutograd);
    if (generic && has(DispatchKey::CPU) && !has(DispatchKey::PrivateUse1)) {
      library.impl(c10::toString(name).c_str(), boxed<run_on_twins>());
    }
  }
}

}  // namespace stand_in
