#pragma once

#include "train/packing.h"

namespace inphase {

/// The auxiliary losses: MoE load balancing, the indexers' loss and the MTP loss. Each is a mean
/// over all ranks' rows, so it does not depend on the parallel layout.
class SideLosses {
 public:
  /// Attaches the losses to the microbatches. Counting the experts' load takes a forward pass.
  SideLosses(const Model& model, std::vector<Microbatch>& microbatches);

  /// The unweighted losses, by metric name. All ranks call it after the backward passes.
  std::map<std::string, double> report() const;

  /// The experts' load, as `Router::add_load` fills it. Undefined unless the tuning needs it.
  const Tensor& load() const { return load_; }

 private:
  void count_load(const std::vector<Microbatch>& microbatches);

  /// [layers, experts]: each expert's token count, relative to an even load.
  Tensor relative_load() const;

  /// [layers, experts]: the weight of each expert's mean probability in the balance loss.
  Tensor balance_weights() const;

  const Model& model_;
  int64_t step_rows_;
  Tensor load_;  // of all ranks and layers
  Tensor index_loss_;
  Tensor mtp_loss_;
};

/// Moves the routers' biases towards an even load, if the tuning asks for it.
void update_selection_biases(const Model& model, const Tensor& load);

}  // namespace inphase
