// Pretend GPUs for a CPU build of torch: devices, contexts, streams and events.
//
// Python cannot do this part. Autograd asks C++ which accelerator there is and how many devices it
// has, and then runs each device's backward on a thread of its own, as it does for real GPUs.

#include "driver.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cmath>
#include <thread>

namespace pretend {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

DeviceIndex visible_count = 0;
std::array<std::atomic<bool>, kMostDevices> has_context;
std::array<std::string, kMostDevices> context_errors;
std::atomic<c10::StreamId> last_stream;
// As in CUDA, a new thread starts on device 0 and on the default streams.
thread_local DeviceIndex current = 0;
thread_local std::array<c10::StreamId, kMostDevices> current_streams;

DeviceIndex index_of(Device device) {
  TORCH_CHECK(device.index() < visible_count, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current;
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<at::kCUDA> {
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
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  void synchronizeStream(const Stream& s) const override { wait_for_device(s.device_index()); }
  void synchronizeDevice(DeviceIndex index) const override { wait_for_device(use({at::kCUDA, index}).index()); }
  bool queryStream(const Stream& s) const override { return is_idle(s.device_index()); }

  static Mark& place(void* event) { return *static_cast<Mark*>(event); }
  void record(void** event, const Stream& s, DeviceIndex, c10::EventFlag) const override {
    Mark here = mark(use(s.device()).index());
    double reached = busy_until(here.device);
    here.reached = std::isfinite(reached) ? reached : here.time;
    if (!*event) *event = new Mark;
    place(*event) = here;
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Mark*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return !event || has_passed(place(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) wait_for(place(event));
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    if (!queryEvent(start) || !queryEvent(end)) cuda_error(600, "device not ready");
    return 1000 * (place(end).reached - place(start).reached);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace

Device use(Device device) {
  const auto& error = context_errors[index_of(device)];
  while (error == "hang") std::this_thread::sleep_for(std::chrono::seconds(1));
  if (!error.empty()) cuda_error(2, error);
  has_context[index_of(device)] = true;
  return {at::kCUDA, index_of(device)};
}

}  // namespace pretend

extern "C" {
void set_device_count(int count) { pretend::visible_count = count; }
void refuse_context(int index, const char* error) { pretend::context_errors[index] = error; }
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
  Allocator* getPinnedMemoryAllocator() const override { return pretend::pinned_allocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
