// The device's memory: host memory, handed out by the rules of CUDA's caching allocator.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

namespace stand_in {

const c10::Device kDevice(c10::kPrivateUse1, 0);

// Python sets these flags through ctypes. The functions of the same names in __init__.py say what each flag imitates.
extern "C" {
bool hidden_from_profiler = false;
bool without_statistics = false;
bool expandable_segments = false;
}

// The allocator reserves large segments and cuts them into blocks. A freed block stays reserved, and joins its free
// neighbours. Requests of up to 1 MiB are served from "small" segments, and all others from "large" ones.
class CachingAllocator final : public c10::DeviceAllocator {
 public:
  // Never destroyed, because tensors are still freed while the process exits.
  static CachingAllocator& instance() {
    static auto* allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t requested) override {
    char* address = requested ? take(requested) : nullptr;
    return {address, address, raw_deleter(), kDevice};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* address) {
      if (address) instance().give_back(static_cast<char*>(address));
    };
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return !without_statistics; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  void emptyCache(c10::MempoolId_t) override {
    std::lock_guard lock(mutex_);
    std::erase_if(unused_, [&](const auto& entry) {
      Block block = blocks_.at(entry.second);
      if (block.size != block.segment.size) return false;
      count(stats_.segment, block, -1);
      count(stats_.reserved_bytes, block, -block.size);
      blocks_.erase(entry.second);
      std::free(entry.second);
      return true;
    });
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex_);
    auto stats = stats_;
    if (hidden_from_profiler) {
      // cudaMallocAsync knows only the current and the highest number of bytes.
      stats.allocation = stats.segment = stats.requested_bytes = {};
      for (auto& stat : stats.allocated_bytes) stat.reset_accumulated();
    }
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex) override { reset(&Stat::reset_accumulated); }
  void resetPeakStats(c10::DeviceIndex) override { reset(&Stat::reset_peak); }

 private:
  using Stat = c10::CachingAllocator::Stat;
  using StatArray = c10::CachingAllocator::StatArray;
  static constexpr int64_t kGrain = 512, kMiB = 1 << 20;

  struct Segment {
    int64_t number, size;
    bool small;
  };
  struct Block {
    Segment segment;
    int64_t size;
    int64_t requested;  // 0 while the block is unused
  };
  // Orders unused blocks by pool and size, and then by age, so that the choice does not depend on the host's addresses.
  using Rank = std::tuple<bool, int64_t, int64_t, char*>;

  static Rank rank(char* address, const Block& block) {
    return {block.segment.small, block.size, block.segment.number, address};
  }
  static int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

  char* take(int64_t requested) {
    std::lock_guard lock(mutex_);
    int64_t size = round_up(requested, kGrain);
    bool small = size <= kMiB;
    auto best = unused_.lower_bound({small, size, 0, nullptr});
    char* address;
    if (best != unused_.end() && std::get<0>(best->first) == small) {
      address = best->second;
      unused_.erase(best);
    } else {
      address = reserve(size, small);
    }
    Block& block = blocks_.at(address);
    // A block in the large pool is not split if 1 MiB or less would remain. The caller then gets the whole block.
    int64_t rest = block.size - size;
    if (rest > (small || expandable_segments ? 0 : kMiB)) {
      block.size = size;
      Block& tail = blocks_[address + size] = {block.segment, rest, 0};
      unused_[rank(address + size, tail)] = address + size;
    }
    block.requested = requested;
    record(address, block, +1);
    return address;
  }

  char* reserve(int64_t size, bool small) {
    size = small ? 2 * kMiB : size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
    auto* address = static_cast<char*>(std::aligned_alloc(kGrain, size));
    TORCH_CHECK_WITH(OutOfMemoryError, address, "the stand-in device is out of memory: tried to reserve ", size, " bytes");
    Block& block = blocks_[address] = {{++stats_.num_device_alloc, size, small}, size, 0};
    count(stats_.segment, block, 1);
    count(stats_.reserved_bytes, block, size);
    return address;
  }

  void give_back(char* address) {
    std::lock_guard lock(mutex_);
    auto freed = blocks_.find(address);
    record(address, freed->second, -1);
    freed->second.requested = 0;
    auto can_join = [&](auto other) {
      return !other->second.requested && other->second.segment.number == freed->second.segment.number;
    };
    if (auto next = std::next(freed); next != blocks_.end() && can_join(next)) {
      unused_.erase(rank(next->first, next->second));
      freed->second.size += next->second.size;
      blocks_.erase(next);
    }
    if (freed != blocks_.begin() && can_join(std::prev(freed))) {
      auto previous = std::prev(freed);
      unused_.erase(rank(previous->first, previous->second));
      previous->second.size += freed->second.size;
      blocks_.erase(freed);
      freed = previous;
    }
    unused_[rank(freed->first, freed->second)] = freed->first;
  }

  // Notes an allocation (sign +1) or a free (sign -1) in the statistics and in the profile.
  void record(char* address, const Block& block, int sign) {
    count(stats_.allocation, block, sign);
    count(stats_.allocated_bytes, block, sign * block.size);
    count(stats_.requested_bytes, block, sign * block.requested);
    if (hidden_from_profiler) return;
    c10::reportMemoryUsageToProfiler(
        address, sign * block.size, stats_.allocated_bytes[0].current, stats_.reserved_bytes[0].current, kDevice);
  }

  // Each statistic has three entries: both pools together, the small pool and the large pool.
  static void count(StatArray& stats, const Block& block, int64_t change) {
    for (int pool : {0, block.segment.small ? 1 : 2}) {
      change > 0 ? stats[pool].increase(change) : stats[pool].decrease(-change);
    }
  }

  void reset(void (Stat::*how)()) {
    std::lock_guard lock(mutex_);
    auto& s = stats_;
    for (auto* stats : {&s.allocation, &s.segment, &s.allocated_bytes, &s.requested_bytes, &s.reserved_bytes}) {
      for (auto& stat : *stats) (stat.*how)();
    }
  }

  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::map<Rank, char*> unused_;
  c10::CachingDeviceAllocator::DeviceStats stats_;
};

// Page-locked host memory, for `pin_memory`. It is ordinary memory whose addresses are remembered.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t size) override {
    auto* address = new char[size];
    std::lock_guard lock(mutex_);
    starts_by_end_[address + size] = address;
    return {address, address + size, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }

  bool holds(const void* address) {
    std::lock_guard lock(mutex_);
    auto found = starts_by_end_.lower_bound(address);
    return found != starts_by_end_.end() && found->second <= address;
  }

 private:
  static void release(void* end) {
    std::lock_guard lock(instance().mutex_);
    delete[] instance().starts_by_end_.extract(end).mapped();
  }

  std::mutex mutex_;
  std::map<const void*, char*> starts_by_end_;
};

}  // namespace stand_in
