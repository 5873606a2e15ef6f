#include "ops/host_call.h"

#include <c10/cuda/CUDAException.h>

#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

/// Not from Torch's allocator, which ties what is allocated during a capture to that graph.
std::shared_ptr<char> pinned_bytes(size_t count) {
  void* memory = nullptr;
  C10_CUDA_CHECK(cudaHostAlloc(&memory, count, cudaHostAllocDefault));
  return {static_cast<char*>(memory), cudaFreeHost};
}

}  // namespace

HostCall::HostCall(size_t input_bytes, size_t output_bytes, Function function)
    : input_(pinned_bytes(input_bytes)),
      output_(pinned_bytes(output_bytes)),
      function_(std::move(function)) {}

void HostCall::run(const Tensor& input, const Tensor& output) {
  const auto call = [](void* self) {
    const auto& own = *static_cast<const HostCall*>(self);
    own.function_(own.input_.get(), own.output_.get());
  };
  C10_CUDA_CHECK(cudaMemcpyAsync(input_.get(), input.const_data_ptr(), input.nbytes(),
                                 cudaMemcpyDeviceToHost, stream()));
  C10_CUDA_CHECK(cudaLaunchHostFunc(stream(), call, this));
  C10_CUDA_CHECK(cudaMemcpyAsync(output.data_ptr(), output_.get(), output.nbytes(),
                                 cudaMemcpyHostToDevice, stream()));
}

}  // namespace inphase::ops::cuda
