#include "kernels/common.cuh"
#include "kernels/upload.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

/// The host has rewritten its addresses since they were last read, so no cache may serve them.
__global__ void upload_kernel(const uint8_t* host, uint8_t* device, int64_t bytes) {
  wait_without_starting_next();
  const int64_t first = thread_id() * int64_t{sizeof(int4)};
  if (first + int64_t{sizeof(int4)} <= bytes) {
    *reinterpret_cast<int4*>(device + first) = __ldcv(reinterpret_cast<const int4*>(host + first));
  }
  if (const int64_t last = bytes - 1 - thread_id(); thread_id() < bytes % int64_t{sizeof(int4)}) {
    device[last] = __ldcv(host + last);
  }
  __threadfence();
}

}  // namespace

void upload(const void* host, void* device, int64_t bytes, cudaStream_t stream) {
  launch(upload_kernel, {dim3(blocks_for(bytes, kThreads * sizeof(int4))), kThreads}, stream,
         static_cast<const uint8_t*>(host), static_cast<uint8_t*>(device), bytes);
}

}  // namespace inphase::kernels
