#pragma once

#include <c10/core/Device.h>

namespace pretend {

constexpr int kMostDevices = 16;

// The device with its index filled in. From now on this process has a context on it.
c10::Device use(c10::Device device);

// Called wherever a real host would wait for its GPU. Raises under `set_sync_debug_mode("error")`.
void wait_for_device();

bool is_pinned(const void* storage);

}  // namespace pretend
