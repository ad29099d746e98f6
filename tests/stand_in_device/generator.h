// The device's random numbers. As on CUDA, a generator's state is a seed and an offset that each random op advances.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "allocator.h"

namespace stand_in {

class Generator final : public c10::GeneratorImpl {
 public:
  Generator() : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  static c10::DeviceType device_type() { return c10::kPrivateUse1; }

  // Advances the offset, and returns the seed from which the CPU kernel of one op draws its numbers.
  uint64_t next_seed() {
    std::lock_guard lock(mutex_);
    state_.offset += 4;
    return (state_.seed * 0x9E3779B97F4A7C15 + state_.offset * 0xD1B54A32D192ED03) >> 32;
  }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state_}, c10::kByte);
    std::memcpy(bytes.data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

 private:
  Generator* clone_impl() const override {
    auto* clone = new Generator;
    clone->state_ = state_;
    return clone;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state_;
};

// The first generator that is created becomes the default. __init__.py creates it, so that it has a Python object.
at::Generator& default_generator() {
  static auto* generator = new at::Generator;
  return *generator;
}

at::Generator new_generator() {
  auto generator = at::make_generator<Generator>();
  if (!default_generator().defined()) default_generator() = generator;
  return generator;
}

}  // namespace stand_in
