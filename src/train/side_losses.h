#pragma once

#include "train/packing.h"

namespace inphase {

/// The losses that layers add to a step: the routers' balance, the indexers', and the MTP head's.
/// Each is a mean over the whole step, so no layout changes it.
class SideLosses {
 public:
  /// Prepares the microbatches for them. Counting the experts' load takes a forward pass.
  SideLosses(const Model& model, std::vector<Microbatch>& microbatches);

  /// After the backward passes, on all ranks: the losses without their coefficients, by the names
  /// of their metrics.
  std::map<std::string, double> report() const;

  /// After an update, if the run asks for it.
  void update_selection_biases() const;

 private:
  void count_load(const std::vector<Microbatch>& microbatches);

  /// [layers, experts]: how often each was chosen, over the mean of that.
  Tensor relative_load() const;

  /// [layers, experts]: the factor of each one's mean probability in the balance loss.
  Tensor balance_weights() const;

  const Model& model_;
  int64_t step_rows_;
  Tensor load_;  // of all ranks and layers, as `Router::add_load` fills it
  Tensor index_loss_;
  Tensor prediction_loss_;
};

}  // namespace inphase
