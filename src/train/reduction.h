#pragma once

#include <set>

#include "models/model.h"

namespace inphase {

/// Reduces one update's gradient over the ranks, into each parameter's `owned_grad`. The gradient
/// may accumulate over several `forward_backward` calls.
class GradientReduction {
 public:
  explicit GradientReduction(Model& model) : model_(model), mesh_(model.mesh()) {}

  /// Call before the microbatches of each `forward_backward`.
  void begin_passes() { started_.clear(); }

  /// Signals that a microbatch has finished accumulating into this unit's gradients.
  void report_ready(const Unit& unit, bool last_microbatch);

  /// Waits for the reduce-scatter in flight, which frees its bucket's gradients.
  void finish_bucket();

  /// Sums all that is left. It must be called once for each update, after the last backward pass.
  void finish();

  /// The peak memory of FSDP's gathered weights and unsharded gradients, and of gradients that
  /// visit from the host.
  static int64_t transient_bytes(Model& model);

 private:
  void start_bucket(const Unit& unit);
  void start_bucket_among(const RankGroup& replicas, Unit bucket);
  void sum_small_parameters();
  void sum_copies_over_tp();
  void sum_both_ends();

  Model& model_;
  const Mesh& mesh_;
  std::set<const Parameter*> started_;  // whose gradients were sent during the latest passes

  // The bucket in flight.
  Unit bucket_;
  Tensor bucket_sums_;
  Pending bucket_pending_;
};

}  // namespace inphase
