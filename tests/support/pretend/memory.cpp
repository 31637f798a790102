// Device memory, which is counted for each process and has a limit, and pinned memory.

#include "driver.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

namespace pretend {
namespace {

using c10::DeviceIndex;

struct Account {
  int64_t total = 0, limit = 0, used = 0, peak = 0;
};

struct Block {
  DeviceIndex device;
  int64_t size;
};

// Tensors outlive static destructors.
auto& lock = *new std::mutex;
auto& device_blocks = *new std::map<const void*, Block>;
auto& pinned_blocks = *new std::map<const void*, size_t>;
std::array<Account, kMostDevices> accounts;
int64_t allocations = 0, first_to_fail = 0, last_to_fail = -1;

// Fresh bytes read as NaN, so that a number that was never written shows.
void* fresh_bytes(size_t size) {
  size = (size / 64 + 1) * 64;
  return std::memset(std::aligned_alloc(64, size), 0xff, size);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    auto device = use(at::kCUDA);
    int64_t size = (wanted + 511) / 512 * 512;
    std::lock_guard hold(lock);
    auto& account = accounts[device.index()];
    if (size) {
      ++allocations;
      bool chosen = first_to_fail <= allocations && allocations <= last_to_fail;
      TORCH_CHECK_WITH(OutOfMemoryError, !chosen && account.used + size <= account.limit,
                       "CUDA out of memory. Tried to allocate ", size, " bytes on ", device, ".");
    }
    void* data = fresh_bytes(wanted);
    device_blocks[data] = {device.index(), size};
    account.peak = std::max(account.peak, account.used += size);
    return {data, data, release, device};
  }
  static void release(void* data) {
    std::lock_guard hold(lock);
    auto block = device_blocks.extract(data).mapped();
    accounts[block.device].used -= block.size;
    std::free(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex device) override { accounts[device].peak = accounts[device].used; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = accounts[device].used;
    stats.allocated_bytes[0].peak = accounts[device].peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    auto& account = accounts[use({at::kCUDA, device}).index()];
    return {std::max<int64_t>(account.limit - account.used, 0), account.total};
  }
};
REGISTER_ALLOCATOR(at::kCUDA, new DeviceAllocator)

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    use(at::kCUDA);
    void* data = fresh_bytes(size);
    std::lock_guard hold(lock);
    pinned_blocks[data] = size;
    return {data, data, release, at::kCPU};
  }
  static void release(void* data) {
    std::lock_guard hold(lock);
    pinned_blocks.erase(data);
    std::free(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} pinned;

}  // namespace

c10::Allocator* pinned_allocator() { return &pinned; }

bool is_pinned(const void* storage) {
  std::lock_guard hold(lock);
  return pinned_blocks.contains(storage);
}

}  // namespace pretend

using namespace pretend;

extern "C" {
void set_memory(int device, int64_t total, int64_t limit) {
  accounts[device].total = total;
  accounts[device].limit = limit;
}
int64_t count_allocations() { return allocations; }
void fail_allocations(int64_t spared, int64_t count) {
  first_to_fail = allocations + spared + 1;
  last_to_fail = allocations + spared + count;
}
}
