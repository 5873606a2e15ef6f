#pragma once

#include "checkpoint/adapter_state.h"
#include "layers/row_adapters.h"
#include "train/optimizer.h"

namespace inphase {

/// One of many adapters that learn on a frozen model, with its own gradient and AdamW's state. It
/// moves to the model's device when it is used, and stays there until `park`.
class TrainedAdapter {
 public:
  /// Missing moments start at zero.
  TrainedAdapter(const Model& model, AdapterState state);

  /// Moves it to the host, with any gradient.
  void park();
  bool is_parked() const { return factors_.empty(); }

  /// Clips the gradient, updates the weights and clears it. Reads only AdamW's numbers from
  /// `options`.
  UpdateReport update(double lr, const OptimizerOptions& options);
  void zero_grad() { grad_.reset(); }

  /// A copy on the host.
  AdapterState state(bool with_moments) const;

  /// A copy of the weights in the model's dtype, made where they are. That is quick, and another
  /// thread may then bring it to the host.
  AdapterState snapshot() const;

  /// Consecutive rows of a batch, and their adapter.
  struct Run {
    Range rows;
    TrainedAdapter* adapter;
  };

  /// Each run gets GEMMs of its own, so no adapter's gradient has another's rows in its sums.
  static std::shared_ptr<const RowAdapters> for_runs(std::vector<Run> runs);

 private:
  class Runs;

  void move_to(at::Device device);
  void wake();

  const Model& model_;
  AdapterState state_;
  Tensor grad_;                       // undefined while it is zero
  std::vector<SiteFactors> factors_;  // by site; empty while parked
};

}  // namespace inphase
