#include "ops/graphs.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>

#include "core/graph_breaks.h"
#include "ops/cuda/stream_order.h"

namespace inphase::ops::cuda {
namespace {

/// What a replay launches in turn: the parts of a graph, and whatever was left out between them.
using Launches = std::vector<std::function<void()>>;

/// Torch keeps a workspace of 32 MiB for each stream that has ever used cuBLAS.
c10::cuda::CUDAStream the_capture_stream() {
  static const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  return stream;
}

struct EndedPools {
  std::mutex mutex;
  std::vector<at::cuda::MempoolId_t> ids;
};

/// It is never destroyed, since graphs may end after all statics have.
EndedPools& ended_pools() {
  static auto* const pools = new EndedPools;
  return *pools;
}

class CudaGraphs : public Graphs {
 public:
  CudaGraphs() = default;
  CudaGraphs(const CudaGraphs&) = delete;
  CudaGraphs& operator=(const CudaGraphs&) = delete;

  /// A replay may still be running, so the pool's memory is not freed here.
  ~CudaGraphs() override {
    const std::scoped_lock lock(ended_pools().mutex);
    ended_pools().ids.push_back(pool_);
  }

  void run(int64_t key, const std::function<void()>& work) override {
    if (!by_key_.contains(key)) {
      by_key_[key] = capture(work);
    }
    for (const std::function<void()>& launch : by_key_[key]) {
      launch();
    }
  }

 private:
  using Part = std::shared_ptr<at::cuda::CUDAGraph>;

  Part begin_part() const {
    auto part = std::make_shared<at::cuda::CUDAGraph>();
    part->capture_begin(pool_, cudaStreamCaptureModeRelaxed);
    return part;
  }

  bool has_captured_work() const {
    cudaStreamCaptureStatus status{};
    size_t last_nodes = 0;
    C10_CUDA_CHECK(cudaStreamGetCaptureInfo(capture_stream_, &status, nullptr, nullptr, nullptr,
                                            nullptr, &last_nodes));
    return last_nodes > 0;
  }

  /// Nothing runs during a capture, so it overlaps whatever the device has queued.
  Launches capture(const std::function<void()>& work) {
    const std::scoped_lock alone(graph_capture_mutex());
    // Creating these is not allowed during a capture.
    at::cuda::getCurrentCUDABlasHandle();
    at::cuda::getCurrentCUDABlasLtHandle();
    const c10::cuda::CUDAStreamGuard guard(capture_stream_);
    Launches launches;
    Part part = begin_part();
    const auto end_part = [&] {
      const Part ended = std::exchange(part, nullptr);
      ended->capture_end();
      launches.emplace_back([ended] { ended->replay(); });
    };
    break_graph = [&](std::function<void()> launch) {
      if (has_captured_work()) {
        end_part();
        part = begin_part();
      }
      launches.push_back(std::move(launch));
    };
    const auto unset = c10::make_scope_exit([] { break_graph = nullptr; });
    try {
      work();
    } catch (...) {
      if (part) {
        end_part();
      }
      throw;
    }
    end_part();
    return launches;
  }

  c10::cuda::CUDAStream capture_stream_ = the_capture_stream();
  at::cuda::MempoolId_t pool_ = at::cuda::graph_pool_handle();
  std::map<int64_t, Launches> by_key_;
};

}  // namespace

void run_side_by_side(const std::function<void()>& first, const std::function<void()>& second) {
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None) {
    first();
    second();
    return;
  }
  static const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool(/*isHighPriority=*/true);
  fork_and_join(side, second, first);
}

std::unique_ptr<Graphs> make_graphs() {
  return std::make_unique<CudaGraphs>();
}

void free_ended_graphs() {
  // Unlike cudaFree, unmapping an expandable segment waits for no other stream.
  c10::cuda::device_synchronize();
  const std::scoped_lock lock(ended_pools().mutex);
  for (const at::cuda::MempoolId_t& pool : std::exchange(ended_pools().ids, {})) {
    c10::cuda::CUDACachingAllocator::emptyCache(pool);
  }
}

}  // namespace inphase::ops::cuda
