#pragma once

#include <functional>
#include <memory>

#include "core/types.h"

namespace inphase::ops::cuda {

/// A host function in the order of a CUDA stream. Its caller does not wait for the device, and a
/// graph can capture it. It must outlive such a graph, and run on one stream at a time.
class HostCall {
 public:
  /// Maps the input's bytes to the output's. It must neither throw nor call CUDA.
  using Function = std::function<void(const char* input, char* output)>;

  HostCall(size_t input_bytes, size_t output_bytes, Function function);
  HostCall(const HostCall&) = delete;
  HostCall& operator=(const HostCall&) = delete;

  /// Both are contiguous, on the device, and of the sizes given above.
  void run(const Tensor& input, const Tensor& output);

 private:
  std::shared_ptr<char> input_;  // pinned
  std::shared_ptr<char> output_;
  Function function_;
};

}  // namespace inphase::ops::cuda
