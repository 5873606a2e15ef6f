#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <future>

namespace inphase {

/// How long a thread waits for another before it looks for a request to stop.
inline constexpr std::chrono::milliseconds kStopPollInterval(20);

/// Runs `work` on a thread of its own, and on this thread's stream.
template <typename Work>
auto start_sampling_thread(c10::Device device, Work work) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return std::async(std::launch::async, [stream, work = std::move(work)] {
    const c10::StreamGuard guard(stream);
    return work();
  });
}

}  // namespace inphase
