#pragma once

#include <vector>

#include "parallel/rank_group.h"

namespace inphase {

/// The layout of targets concatenated sequence by sequence. Reductions run on the host, so they are
/// deterministic.
class Sequences {
 public:
  /// The other ranks of `sharers` have the batch's other sequences.
  explicit Sequences(std::vector<int64_t> lengths, RankGroup sharers = {})
      : sharers_(std::move(sharers)),
        lengths_(std::move(lengths)),
        counts_(at::tensor(at::ArrayRef(lengths_))),
        owners_(at::repeat_interleave(counts_)) {}

  const std::vector<int64_t>& lengths() const { return lengths_; }
  const Tensor& owners() const { return owners_; }  // each target's sequence
  int64_t targets() const { return owners_.size(0); }

  // Per-sequence reductions of per-target values. An empty sequence gives 0.
  Tensor sum(const Tensor& values) const {
    return at::zeros(counts_.sizes(), values.options()).index_add(0, owners_, values);
  }
  Tensor mean(const Tensor& values) const { return sum(values) / counts_.clamp_min(1); }

  /// Gives each target its sequence's value.
  Tensor spread(const Tensor& values) const { return values.index_select(0, owners_); }

  /// The sum of all values on all sharers, which must each call it.
  double total(const Tensor& values) const {
    const Tensor sum = values.sum(at::kDouble).view({1});
    sharers_.sum_on_host(sum);
    return sum.item<double>();
  }
  double total_targets() const { return total(counts_); }

 private:
  RankGroup sharers_;
  std::vector<int64_t> lengths_;
  Tensor counts_;
  Tensor owners_;
};

}  // namespace inphase
