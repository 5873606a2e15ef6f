#pragma once

#include <functional>
#include <memory>

#include "core/types.h"

namespace inphase::ops {

/// CUDA graphs that never run at the same time, and so share the memory of their temporaries.
class Graphs {
 public:
  virtual ~Graphs() = default;

  /// Runs the kernels that `work` queues. It is called only the first time for each key; after
  /// that the same kernels run on the same addresses.
  virtual void run(int64_t key, const std::function<void()>& work) = 0;
};

namespace cuda {
std::unique_ptr<Graphs> make_graphs();
}  // namespace cuda

}  // namespace inphase::ops
