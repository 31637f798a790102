// Each device's queue of work, as far as the host can observe it.
//
// Kernels compute at once. What lags is the device's position in its queue: a *hold* (an unfinished
// collective, or `torch.cuda._sleep`) keeps it back until a given time, which may be never. Events
// behind a hold have not passed, and waits block, deaf to signals. A device's streams share a queue.

#include "driver.h"

#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace pretend {
namespace {

// Unless the host waits, this is how long it takes to see that an event has passed, or a failure.
double event_lag = 0.005;
constexpr double kFailureLag = 0.3;

struct Queue {
  std::map<int64_t, double> holds;  // When each ends.
  double drained_at = 0;
  std::optional<Mark> failure;
  bool failure_seen = false;
};

struct Doubt {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t hold;
};

// Tensors and events outlive static destructors.
auto& lock = *new std::recursive_mutex;
auto& queues = *new std::array<Queue, kMostDevices>;
auto& doubts = *new std::map<c10::StorageImpl*, Doubt>;
int64_t last_hold = 0;
std::atomic<bool> waits_forbidden;
std::atomic<int64_t> waits, launches;

double now() {  // The clock of Python's `time.monotonic`, which all processes share.
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// When the device gets to this place, or 0 if nothing keeps it back.
double held_until(const Mark& place) {
  auto& holds = queues[place.device].holds;
  std::erase_if(holds, [time = now()](auto& hold) { return hold.second <= time; });
  double until = 0;
  for (auto [id, end] : holds) {
    if (id <= place.hold) until = std::max(until, end);
  }
  return until;
}

// Whether the host knows of a failure, given that it has waited for all that was queued by `time`.
bool has_failed(int device, double time) {
  auto& queue = queues[device];
  if (queue.failure && !held_until(*queue.failure)) {
    queue.failure_seen |= queue.failure->time <= std::max(time, now() - kFailureLag);
  }
  return queue.failure_seen;
}

void raise_failure(int device, double time = 0) {
  if (has_failed(device, time)) cuda_error(710, "device-side assert triggered");
}

void block_until(const Mark& place) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    std::lock_guard hold(lock);
    if (has_failed(place.device, place.time) || !held_until(place)) return;
  }
}

void doubt(c10::StorageImpl* storage, int64_t hold) {
  auto owner = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage);
  doubts.insert_or_assign(storage, Doubt{c10::weak_intrusive_ptr(owner), hold});
}

}  // namespace

void cuda_error(int code, const std::string& text) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, "CUDA error: " + text);
}

Mark mark(int device) {
  std::lock_guard hold(lock);
  raise_failure(device);
  return {device, last_hold, now()};
}

bool has_passed(const Mark& place) {
  std::lock_guard hold(lock);
  raise_failure(place.device);
  auto& queue = queues[place.device];
  if (held_until(place) || (queue.failure && queue.failure->time <= place.time)) return false;
  return place.time <= std::max(queue.drained_at, now() - event_lag);
}

bool is_idle(int device) {
  std::lock_guard hold(lock);
  return !held_until(mark(device)) && !queues[device].failure;
}

void wait_for(const Mark& place) {
  ++waits;
  block_until(place);
  std::lock_guard hold(lock);
  raise_failure(place.device);
  queues[place.device].drained_at = std::max(queues[place.device].drained_at, place.time);
}

void wait_for_device(int device) {
  TORCH_CHECK(!waits_forbidden, "called a synchronizing CUDA operation");
  wait_for(mark(device));
}

void launch(int device) {
  ++launches;
  mark(device);
}

void fail_later(int device) {
  std::lock_guard hold(lock);
  if (!queues[device].failure) queues[device].failure = mark(device);
}

void inherit_doubt(const std::vector<c10::Storage>& read, const std::vector<c10::Storage>& written) {
  std::lock_guard hold(lock);
  if (doubts.empty()) return;
  if (std::ranges::all_of(queues, [](auto& queue) { return queue.holds.empty(); })) return doubts.clear();
  int64_t latest = 0;
  for (auto& storage : read) {
    auto found = doubts.find(storage.unsafeGetStorageImpl());
    if (found != doubts.end()) latest = std::max(latest, found->second.hold);
  }
  for (auto& storage : written) doubt(storage.unsafeGetStorageImpl(), latest);
}

}  // namespace pretend

using namespace pretend;

extern "C" {
void forbid_waits(bool forbidden) { waits_forbidden = forbidden; }
int64_t count_waits() { return waits; }
int64_t count_launches() { return launches; }

double exchange_event_lag(double seconds) {
  std::lock_guard hold(lock);
  return std::exchange(event_lag, seconds);
}

// When a kernel that is queued now would start. Never, behind one that fails.
double busy_until(int device) {
  std::lock_guard hold(lock);
  return queues[device].failure ? INFINITY : std::max(now(), held_until({device, last_hold, 0}));
}

int64_t add_hold(int device, double until) {
  std::lock_guard hold(lock);
  queues[device].holds[++last_hold] = until;
  return last_hold;
}

void add_doubt(c10::StorageImpl* storage, int64_t id) {
  std::lock_guard hold(lock);
  doubt(storage, id);
}

void hold_for_ever(int device, int64_t id) {
  std::lock_guard hold(lock);
  held_until({device, id, 0});
  if (queues[device].holds.contains(id)) queues[device].holds[id] = INFINITY;
}

// Ends a collective before its time. All that was computed from its results becomes garbage.
void cut_hold(int device, int64_t id) {
  std::lock_guard hold(lock);
  held_until({device, id, 0});
  if (!queues[device].holds.erase(id)) return;
  for (auto& [_, each] : doubts) {
    auto storage = each.storage.lock();
    if (storage && each.hold >= id) std::memset(storage->mutable_data(), 0xff, storage->nbytes());
  }
}

void drain(int device) { block_until({device, last_hold, now()}); }
}
