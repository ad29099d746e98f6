// Registers the stand-in as torch's out-of-tree backend, which torch calls PrivateUse1. It has one device and one stream.
// The parts are headers of this one file, because nearly all the time to build goes into reading torch's headers.

// Leaves out the declarations of torch's ops, other than Tensor's methods.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "autocast.h"

namespace stand_in {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// Every op has finished when it returns, so streams and events have nothing to do but count the waits.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device) const override { return getStream(kDevice); }
  Stream getNewStream(Device, int) const override { return getStream(kDevice); }
  Stream exchangeStream(Stream) const override { return getStream(kDevice); }
  bool queryStream(const Stream&) const override { return true; }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream&) const override { ++waits; }
  void synchronizeEvent(void*) const override { ++waits; }
  void synchronizeDevice(DeviceIndex) const override { ++waits; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }

  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return new_generator(); }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::instance().holds(address); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto memory = CachingAllocator::instance().allocate(size);
    if (size && storage.data()) std::memcpy(memory.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(size);
  }
};

extern "C" void register_device() {
  c10::SetAllocator(kDevice.type(), &CachingAllocator::instance());
  c10::impl::DeviceGuardImplRegistrar(kDevice.type(), new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

extern "C" int64_t host_waits() { return waits; }

}  // namespace stand_in
