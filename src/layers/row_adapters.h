#pragma once

#include <memory>

#include "core/types.h"

namespace inphase {

/// The adapters of a batch whose rows do not all have the same one. `site` is an index into the
/// model's `AdapterSites`, and x has the batch's rows from `first_row` on.
class RowAdapters {
 public:
  virtual ~RowAdapters() = default;

  /// `out` plus the adapters' part. It may overwrite `out`.
  virtual Tensor add_to(const Tensor& out, size_t site, const Tensor& x,
                        int64_t first_row) const = 0;

  /// Accumulates the gradients of the adapters that learn. Returns `d_x` plus the adapters' part,
  /// and may overwrite it.
  virtual Tensor backward(const Tensor& d_x, size_t /*site*/, const Tensor& /*x*/,
                          const Tensor& /*d_out*/, int64_t /*first_row*/) const {
    return d_x;
  }
};

/// While it lives, the linear layers and the head on this thread use these adapters, or none.
class ActiveAdapters {
 public:
  explicit ActiveAdapters(std::shared_ptr<const RowAdapters> adapters)
      : outer_(std::exchange(current(), std::move(adapters))) {}
  ActiveAdapters(const ActiveAdapters&) = delete;
  ActiveAdapters& operator=(const ActiveAdapters&) = delete;
  ~ActiveAdapters() { current() = std::move(outer_); }

  static const std::shared_ptr<const RowAdapters>& get() { return current(); }

 private:
  static std::shared_ptr<const RowAdapters>& current() {
    thread_local std::shared_ptr<const RowAdapters> adapters;
    return adapters;
  }

  std::shared_ptr<const RowAdapters> outer_;
};

}  // namespace inphase
