#pragma once

#include "parallel/delivery.h"
#include "rl/losses.h"

namespace inphase {

/// Which rank of DP trains on which sequences of one update. Each owns a consecutive run of them,
/// with about equally many rows, and its ranks of CP, TP and PP own the same.
class Deal {
 public:
  /// Each has a number for every sequence of the update. See `added_rows` for the rows.
  Deal(const Mesh& mesh, std::span<const int64_t> rows, std::span<const int64_t> targets);

  Range own() const { return runs_[mesh_->dp.rank()]; }

  /// The replicas that train on a sequence.
  Range owners(int64_t sequence) const;

  /// The targets of all ranks.
  int64_t targets() const { return c10::sum_integers(targets_); }

  // For hooks, which run on the first rank and see a whole update. All ranks must call these. The
  // tensors are on the host, with a value for each target.

  /// Float32: all ranks' values on the first rank, and none on the others.
  Tensor gather(const Tensor& own) const;

  /// Float64: this rank's part of the first rank's values. Undefined if those are.
  Tensor scatter(const Tensor& all) const;
  LossGradient scatter(const LossGradient& all) const;

 private:
  const Mesh* mesh_;
  std::vector<Range> runs_;       // for each rank of DP
  std::vector<int64_t> targets_;  // the same
};

}  // namespace inphase
