#pragma once

#include "kernels/delta_rule.h"
#include "ops/delta_rule.h"

namespace inphase::ops::cuda {

/// One run of the delta rule's kernels, with what its backward pass needs. Results go into tensors
/// that the caller provides, which may be columns of wider ones.
class DeltaRulePass {
 public:
  struct Options {
    DeltaRuleOptions rule;
    bool keep_for_backward = false;
    bool leave_chunk_open = false;  // the final state is the one after the last whole chunk
    Tensor parents;  // int64: which of the given states each segment starts from; or its own
  };

  /// Runs the forward pass. `result.state` may be undefined.
  DeltaRulePass(const DeltaRuleInputs& inputs, Segments segments, const Options& options,
                const DeltaRuleResult& result);

  /// Fills `d_inputs`. Either state's gradient may be undefined.
  void backward(const DeltaRuleResult& d_result, const DeltaRuleInputs& d_inputs) const;

  /// An uninitialised state for each segment.
  static Tensor empty_state(const Tensor& like, const Segments& segments, int64_t value_heads);

 private:
  kernels::DeltaRule describe() const;

  Tensor q_;
  Tensor k_;
  int64_t value_heads_;
  Segments segments_;
  DeltaRuleOptions options_;
  Tensor plans_;
  Tensor states_;
  Tensor written_;
};

}  // namespace inphase::ops::cuda
