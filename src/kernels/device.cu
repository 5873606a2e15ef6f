#include <cstdlib>
#include <mutex>

#include "kernels/common.cuh"

namespace inphase::kernels {
namespace {

int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kMarkerThreads = 2 * kWarp;
#else
constexpr int kMarkerThreads = kWarp;
#endif

/// Never launched. Its launch bound tells the host which architecture's code the driver loaded.
__global__ void __launch_bounds__(kMarkerThreads) marker_kernel() {}

/// A build without sm_90a runs on Hopper too, but its Hopper kernels are empty.
bool has_hopper_code() {
  cudaFuncAttributes marker = {};
  check(cudaFuncGetAttributes(&marker, marker_kernel));
  return marker.maxThreadsPerBlock == 2 * kWarp;
}

bool is_in_graph(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status));
  return status == cudaStreamCaptureStatusActive;
}

/// The limit is never lowered, since CUDA graphs may replay earlier launches.
void allow_shared_bytes(const void* kernel, size_t bytes) {
  if (bytes == 0) {
    return;
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cudaFuncAttributes attributes = {};
  check(cudaFuncGetAttributes(&attributes, kernel));
  if (static_cast<int>(bytes) > attributes.maxDynamicSharedSizeBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(bytes)));
  }
}

}  // namespace

LaunchConfig::LaunchConfig(const void* kernel, const Grid& grid, cudaStream_t stream,
                           EarlyStart early)
    : config_{grid.blocks, grid.threads, grid.shared_bytes, stream, attributes_, 0} {
  allow_shared_bytes(kernel, grid.shared_bytes);
  if (!use_hopper_kernels()) {
    return;
  }
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  };
  if (grid.cluster > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {grid.cluster, 1, 1};
  }
  const bool in_graph = is_in_graph(stream);
  if (in_graph || early == EarlyStart::kAnywhere) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  // An SM changes its shared-memory carveout only when idle. So a small kernel asks for the
  // maximum, to let GEMMs start beside it. A large kernel needs its L1.
  if (in_graph && static_cast<int>(grid.blocks.x * grid.blocks.y) <= 2 * multiprocessor_count()) {
    add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
        cudaSharedmemCarveoutMaxShared;
  }
}

int multiprocessor_count() {
  return attribute(cudaDevAttrMultiProcessorCount);
}

bool use_hopper_kernels() {
  if (attribute(cudaDevAttrComputeCapabilityMajor) != 9) {
    return false;
  }
  static const bool is_built = has_hopper_code();
  return is_built && std::getenv("INPHASE_PORTABLE_KERNELS") == nullptr;
}

}  // namespace inphase::kernels
