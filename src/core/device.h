#pragma once

#include <string>

#include "core/types.h"

namespace inphase {

/// "cpu" or "cuda". Refuses a device that this build or machine cannot use, and says why.
at::Device parse_device(const std::string& name);

/// "float32" or "bfloat16".
at::ScalarType parse_dtype(const std::string& name);

/// Starts a copy of host values to a device, without waiting for the work queued there.
Tensor upload(const Tensor& host, at::Device device);

template <typename T>
Tensor upload(const std::vector<T>& values, at::Device device) {
  return upload(at::tensor(at::ArrayRef<T>(values)), device);
}

/// Waits for the work queued on a device.
void synchronize(at::Device device);

/// Bytes that new tensors could still take.
int64_t available_bytes(at::Device device);

/// The part of those that a GPU's allocator has not cached. A CUDA graph can take only these.
int64_t unreserved_bytes(at::Device device);

/// Bytes that live tensors hold on a GPU, now and at most so far. Zero for the CPU.
struct MemoryUse {
  int64_t current = 0;
  int64_t peak = 0;
};
MemoryUse memory_use(at::Device device);

/// Hands the GPU allocator's unused blocks back to the driver.
void release_cached_memory(at::Device device);

/// While it lives, the GPU's allocator maps new memory into one range of addresses, where freed
/// blocks of any size join up. It does nothing if the user has configured the allocator.
class ExpandableSegments {
 public:
  ExpandableSegments();
  ExpandableSegments(const ExpandableSegments&) = delete;
  ExpandableSegments& operator=(const ExpandableSegments&) = delete;
  ~ExpandableSegments();

  bool is_on() const { return is_on_; }

 private:
  bool is_on_;
};

}  // namespace inphase
