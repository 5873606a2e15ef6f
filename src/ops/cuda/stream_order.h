#pragma once

#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>

#include <functional>

namespace inphase::ops::cuda {

inline void make_wait(c10::cuda::CUDAStream waiting, c10::cuda::CUDAStream awaited) {
  at::cuda::CUDAEvent event;
  event.record(awaited);
  event.block(waiting);
}

/// Queues `aside` on the stream `side`, and `work` on the current one. Both follow what the current
/// stream held before, and what it gets afterwards follows both.
inline void fork_and_join(c10::cuda::CUDAStream side, const std::function<void()>& aside,
                          const std::function<void()>& work) {
  const c10::cuda::CUDAStream main = c10::cuda::getCurrentCUDAStream();
  make_wait(side, main);
  {
    const c10::cuda::CUDAStreamGuard guard(side);
    aside();
  }
  try {
    work();
  } catch (...) {
    make_wait(main, side);  // or memory that `aside` still reads could be freed and reused
    throw;
  }
  make_wait(main, side);
}

}  // namespace inphase::ops::cuda
