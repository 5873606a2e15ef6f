#pragma once

#include "layers/router.h"
#include "ops/experts.h"

namespace inphase {

/// The biases of a layer's routed experts. They are added by small GEMMs, whose other factor says
/// how much of each expert's bias a row gets.
class ExpertBiases {
 public:
  /// `own` is this rank's part of the `experts`.
  ExpertBiases(const LayerContext& context, const std::string& name, int64_t experts, Range own,
               int64_t width);

  // Both write over their first argument. `routes` count among this rank's experts.
  Tensor add_to_gate_up(const Tensor& gate_up, const Routes& routes,
                        const ops::TokenCopies& copies) const;
  Tensor add_to_sums(const Tensor& sums, const Routes& routes) const;

 private:
  int64_t own_experts_;
  Parameter* gate_up_;
  Parameter* down_;
};

}  // namespace inphase
