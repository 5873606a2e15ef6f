#include <cuda_runtime_api.h>

#include "core/error.h"
#include "core/transfer.h"

namespace inphase::cuda {

// Torch's allocator of pinned memory would round each size up to a power of two.
Tensor pinned_empty(at::IntArrayRef shape, at::ScalarType dtype) {
  const size_t bytes = c10::multiply_integers(shape) * at::elementSize(dtype);
  void* memory = nullptr;
  if (cudaHostAlloc(&memory, bytes, cudaHostAllocDefault) != cudaSuccess) {
    cudaGetLastError();  // or the next launch would report it
    refuse("the host has too little memory that can be pinned for offloading");
  }
  return at::from_blob(
      memory, shape, [](void* freed) { cudaFreeHost(freed); }, dtype);
}

}  // namespace inphase::cuda
