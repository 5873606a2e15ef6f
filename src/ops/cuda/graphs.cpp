#include "ops/graphs.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>

namespace inphase::ops::cuda {
namespace {

class CudaGraphs : public Graphs {
 public:
  void run(int64_t key, const std::function<void()>& work) override {
    if (!graphs_.contains(key)) {
      graphs_[key] = capture(work);
    }
    graphs_[key]->replay();
  }

 private:
  /// Nothing runs during a capture, so it overlaps whatever the device has queued.
  std::unique_ptr<at::cuda::CUDAGraph> capture(const std::function<void()>& work) {
    const std::scoped_lock alone(graph_capture_mutex());
    // Creating these is not allowed during a capture.
    at::cuda::getCurrentCUDABlasHandle();
    at::cuda::getCurrentCUDABlasLtHandle();
    auto graph = std::make_unique<at::cuda::CUDAGraph>();
    const c10::cuda::CUDAStreamGuard guard(capture_stream_);
    graph->capture_begin(pool_, cudaStreamCaptureModeRelaxed);
    try {
      work();
    } catch (...) {
      graph->capture_end();
      throw;
    }
    graph->capture_end();
    return graph;
  }

  c10::cuda::CUDAStream capture_stream_ = c10::cuda::getStreamFromPool();
  at::cuda::MempoolId_t pool_ = at::cuda::graph_pool_handle();
  std::map<int64_t, std::unique_ptr<at::cuda::CUDAGraph>> graphs_;
};

void make_wait(c10::cuda::CUDAStream waiting, c10::cuda::CUDAStream awaited) {
  at::cuda::CUDAEvent event;
  event.record(awaited);
  event.block(waiting);
}

}  // namespace

void run_side_by_side(const std::function<void()>& first, const std::function<void()>& second) {
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None) {
    first();
    second();
    return;
  }
  const c10::cuda::CUDAStream main = c10::cuda::getCurrentCUDAStream();
  static const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool(/*isHighPriority=*/true);
  make_wait(side, main);
  {
    const c10::cuda::CUDAStreamGuard guard(side);
    second();
  }
  first();
  make_wait(main, side);
}

std::unique_ptr<Graphs> make_graphs() {
  return std::make_unique<CudaGraphs>();
}

}  // namespace inphase::ops::cuda
