#pragma once

#include "train/packing.h"

namespace inphase {

/// The losses that layers add to a batch: the routers' balance, the indexers', and the MTP head's.
/// Each is a mean over all ranks' rows, so no layout changes it.
class SideLosses {
 public:
  /// Prepares the microbatches for them. Counting the experts' load takes a forward pass.
  SideLosses(const Model& model, std::vector<Microbatch>& microbatches);

  /// After the backward passes, on all ranks: the losses without their coefficients, by the names
  /// of their metrics.
  std::map<std::string, double> report() const;

  /// The experts' load, as `Router::add_load` fills it. Undefined unless the tuning needs it.
  const Tensor& load() const { return load_; }

 private:
  void count_load(const std::vector<Microbatch>& microbatches);

  /// [layers, experts]: how often each was chosen, over the mean of that.
  Tensor relative_load() const;

  /// [layers, experts]: the factor of each one's mean probability in the balance loss.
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
