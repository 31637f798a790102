// Pretend GPUs for a CPU build of torch: devices, streams, pinned memory and contexts.
//
// Python cannot do this part. Autograd asks C++ which accelerator there is and how many devices it
// has, and then runs each device's backward on a thread of its own, as it does for real GPUs.

#include "driver.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

namespace pretend {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

DeviceIndex visible_count = 0;
std::array<std::atomic<bool>, kMostDevices> has_context;
std::atomic<bool> waits_forbidden;
std::atomic<c10::StreamId> last_stream;
// As in CUDA, a new thread starts on device 0 and on the default streams.
thread_local DeviceIndex current = 0;
thread_local std::array<c10::StreamId, kMostDevices> current_streams;

DeviceIndex index_of(Device device) {
  TORCH_CHECK(device.index() < visible_count, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current;
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<at::kCUDA> {
  using Clock = std::chrono::steady_clock;

  DeviceIndex deviceCount() const noexcept override { return visible_count; }
  Device getDevice() const override { return {at::kCUDA, current}; }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  void setDevice(Device device) const override {
    if (index_of(device) != current) current = use(device).index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, {at::kCUDA, index_of(device)}, id);
  }
  Stream getStream(Device d) const noexcept override { return stream(d, current_streams[index_of(d)]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override { return stream(use(d), ++last_stream); }
  Stream exchangeStream(Stream s) const noexcept override {
    return stream(s.device(), std::exchange(current_streams[s.device_index()], s.id()));
  }
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device(); }

  // Kernels run at once, so an event has always passed.
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    use(s.device());
    *event = reinterpret_cast<void*>(Clock::now().time_since_epoch().count());
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    Clock::duration ticks(reinterpret_cast<intptr_t>(end) - reinterpret_cast<intptr_t>(start));
    return std::chrono::duration<double, std::milli>(ticks).count();
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

// Fresh bytes read as NaN, so that a number that was never written shows.
void* fresh_bytes(size_t size) {
  size = (size / 64 + 1) * 64;
  return std::memset(std::aligned_alloc(64, size), 0xff, size);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = fresh_bytes(size);
    return {data, data, std::free, use(at::kCUDA)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} device_allocator;
REGISTER_ALLOCATOR(at::kCUDA, &device_allocator)

std::mutex pinned_lock;
auto& pinned_blocks = *new std::map<const void*, size_t>;  // Tensors outlive static destructors.

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    use(at::kCUDA);
    void* data = fresh_bytes(size);
    std::lock_guard hold(pinned_lock);
    pinned_blocks[data] = size;
    return {data, data, release, at::kCPU};
  }
  static void release(void* data) {
    std::lock_guard hold(pinned_lock);
    pinned_blocks.erase(data);
    std::free(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} pinned_allocator;

}  // namespace

Device use(Device device) {
  has_context[index_of(device)] = true;
  return {at::kCUDA, index_of(device)};
}

void wait_for_device() {
  TORCH_CHECK(!waits_forbidden, "called a synchronizing CUDA operation");
}

bool is_pinned(const void* storage) {
  std::lock_guard hold(pinned_lock);
  return pinned_blocks.contains(storage);
}

}  // namespace pretend

extern "C" {
void set_device_count(int count) { pretend::visible_count = count; }
void forbid_waits(bool forbidden) { pretend::waits_forbidden = forbidden; }
bool has_context(int index) { return pretend::has_context[index]; }
}

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  DeviceIndex deviceCount() const override { return pretend::visible_count; }
  DeviceIndex getCurrentDevice() const override { return pretend::current; }
  bool hasPrimaryContext(DeviceIndex index) const override { return ::has_context(index); }
  bool isPinnedPtr(const void* data) const override { return pretend::is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pretend::pinned_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
