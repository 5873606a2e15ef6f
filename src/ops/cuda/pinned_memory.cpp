#include <ATen/Parallel.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <sys/mman.h>

#include <cstring>

#include "core/error.h"
#include "core/transfer.h"
#include "kernels/upload.h"

namespace inphase::cuda {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

[[noreturn]] void refuse_to_pin() {
  cudaGetLastError();  // or the next launch would report it
  refuse("the host has too little memory that can be pinned for offloading");
}

}  // namespace

// Torch's allocator of pinned memory would round each size up to a power of two, and cudaHostAlloc
// faults the pages in on one thread.
Tensor pinned_zeros(at::IntArrayRef shape, at::ScalarType dtype) {
  const auto element = static_cast<int64_t>(at::elementSize(dtype));
  const int64_t bytes = std::max<int64_t>(c10::multiply_integers(shape) * element, 1);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    refuse_to_pin();
  }
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTFORK);  // or a reward that starts a process would copy it all
  at::parallel_for(0, bytes, kHugePage, [&](int64_t first, int64_t end) {
    std::memset(static_cast<char*>(memory) + first, 0, end - first);
  });
  if (cudaHostRegister(memory, bytes, cudaHostRegisterDefault) != cudaSuccess) {
    munmap(memory, bytes);
    refuse_to_pin();
  }
  const auto release = [bytes](void* pinned) {
    cudaDeviceSynchronize();  // a copy may still be running
    cudaHostUnregister(pinned);
    munmap(pinned, bytes);
  };
  return at::from_blob(memory, shape, release, dtype);
}

Tensor upload_by_kernel(const Tensor& host, at::Device device) {
  const Tensor staged = at::empty(host.sizes(), host.options().pinned_memory(true)).copy_(host);
  Tensor uploaded = at::empty(host.sizes(), host.options().device(device));
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  kernels::upload(staged.const_data_ptr(), uploaded.data_ptr(), static_cast<int64_t>(host.nbytes()),
                  stream);
  at::getHostAllocator(at::kCUDA)->record_event(staged.data_ptr(),
                                                staged.storage().data_ptr().get_context(), stream);
  return uploaded;
}

}  // namespace inphase::cuda
