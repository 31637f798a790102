#pragma once

#include <c10/core/Device.h>
#include <c10/core/Storage.h>

#include <vector>

namespace pretend {

constexpr int kMostDevices = 16;

// driver.cpp

// The device with its index filled in. From now on this process has a context on it.
c10::Device use(c10::Device device);

// memory.cpp

bool is_pinned(const void* storage);
c10::Allocator* pinned_allocator();

// queue.cpp

// A place in a device's queue.
struct Mark {
  int device;
  int64_t hold;  // The last hold before it.
  double time;
  double reached = 0;  // For an event: when the device will get there, as far as was known.
};

Mark mark(int device);
bool has_passed(const Mark& mark);
void wait_for(const Mark& mark);
bool is_idle(int device);

// Called wherever a real host would wait for its GPU. Raises under `set_sync_debug_mode("error")`.
void wait_for_device(int device);

// Counts a kernel. Raises if an earlier one is known by now to have failed.
void launch(int device);

// The kernel just launched will fail an assertion when the device gets to it.
void fail_later(int device);

// What is written is only as good as the unfinished collectives that what was read came from.
void inherit_doubt(const std::vector<c10::Storage>& read, const std::vector<c10::Storage>& written);

[[noreturn]] void cuda_error(int code, const std::string& text);

}  // namespace pretend

extern "C" double busy_until(int device);
