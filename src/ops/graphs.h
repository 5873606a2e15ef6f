#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "core/types.h"

namespace inphase::ops {

/// CUDA graphs that never run at the same time, and so share the memory of their temporaries.
class Graphs {
 public:
  virtual ~Graphs() = default;

  /// Runs the kernels that `work` queues. It is called only the first time for each key; after
  /// that the same kernels run on the same addresses. It may call `break_graph`.
  virtual void run(int64_t key, const std::function<void()>& work) = 0;
};

/// Held during a capture, which another thread's use of the GPU can break. It is recursive
/// because a reward, which holds it too, may sample from a model of its own.
inline std::recursive_mutex& graph_capture_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

namespace cuda {
std::unique_ptr<Graphs> make_graphs();

/// Gives the driver back the memory of all graphs that have been destroyed, and no other.
void free_ended_graphs();

/// Runs two pieces of work that do not depend on each other. In a graph that is being captured they
/// become parallel branches, and otherwise they run in turn.
void run_side_by_side(const std::function<void()>& first, const std::function<void()>& second);
}  // namespace cuda

}  // namespace inphase::ops
