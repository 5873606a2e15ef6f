#pragma once

#include <chrono>
#include <utility>

#include "core/device.h"

namespace inphase {

/// Measures phases in wall-clock seconds, the device's queued work included.
class Stopwatch {
 public:
  explicit Stopwatch(at::Device device) : device_(device) {}

  double lap() {
    synchronize(device_);
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
  }

 private:
  at::Device device_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace inphase
