#pragma once

#include <c10/core/Event.h>

#include <memory>

#include "core/types.h"

namespace inphase {

/// Zeros in the host's memory, for offloading from `device`. For a GPU the memory is pinned.
Tensor zeros_on_host(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);

/// A copy between a GPU and its host. It starts once the work queued so far is done, and runs on a
/// stream for its direction, beside whatever is queued next. On a CPU it is a plain copy.
class Transfer {
 public:
  Transfer() = default;
  Transfer(const Tensor& to, const Tensor& from);
  Transfer(Transfer&&) = default;
  Transfer& operator=(Transfer&& other) noexcept;
  ~Transfer() { await(); }

  /// Makes the GPU's later work wait for the copy, and lets go of both tensors. The host does not
  /// wait.
  void await() noexcept;

  /// The same, but the host waits, and may then read the copy.
  void finish();
  bool is_done() const { return !done_ || done_->query(); }

 private:
  // The allocator does not know of the copy's stream, so these must live until `await`.
  Tensor to_;
  Tensor from_;
  std::unique_ptr<c10::Event> done_;
};

/// Picks a share of a series of tensors, by their sizes and evenly along the series.
class EvenShare {
 public:
  explicit EvenShare(double share) : share_(share) {}

  bool takes(int64_t size) {
    seen_ += size;
    const bool is_behind = static_cast<double>(taken_) < share_ * static_cast<double>(seen_);
    taken_ += is_behind ? size : 0;
    return is_behind;
  }

 private:
  double share_;
  int64_t seen_ = 0;
  int64_t taken_ = 0;
};

namespace cuda {
Tensor pinned_zeros(at::IntArrayRef shape, at::ScalarType dtype);
Tensor upload_by_kernel(const Tensor& host, at::Device device);
}  // namespace cuda

}  // namespace inphase
