#pragma once

#include <set>

#include "models/model.h"

namespace inphase {

/// Adds up the ranks' parts of one update's gradient, into each parameter's `owned_grad`. The
/// gradient may come from several runs of backward passes.
class GradientReduction {
 public:
  explicit GradientReduction(Model& model) : model_(model), mesh_(model.mesh()) {}

  /// Before each run of backward passes.
  void begin_passes() { started_.clear(); }

  /// A microbatch has added all that it will to these gradients.
  void report_ready(const Unit& unit, bool last_microbatch);

  /// Waits for the bucket that is on its way, and so frees its gradients.
  void finish_bucket();

  /// Sums all that is left. It must be called once for each update, after the last backward pass.
  void finish();

  /// The most memory that FSDP takes for one unit, on top of what it always holds.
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

  // The bucket that is on its way.
  Unit bucket_;
  Tensor bucket_sums_;
  Pending bucket_pending_;
};

}  // namespace inphase
