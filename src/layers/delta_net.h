#pragma once

#include "layers/block.h"
#include "layers/linear.h"
#include "ops/delta_net.h"

namespace inphase {

/// Gated DeltaNet: linear attention with a fixed-size state.
class DeltaNet : public Branch {
 public:
  /// How a checkpoint orders the rows of the input projection.
  enum class Stored { kByKind, kByKeyHead };

  DeltaNet(const LayerContext& context, const std::string& name, const ops::DeltaNetShape& shape,
           Stored stored = Stored::kByKind);

  Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const override;
  bool has_decode_kernels() const override { return shape_.has_kernels(); }
  BranchCosts costs() const override;

 private:
  ops::DeltaNetShape shape_;  // of this rank of TP
  RankGroup cp_;
  Linear input_;
  Linear output_;
  Parameter* conv_;
  Parameter* a_log_;
  Parameter* dt_bias_;
  Parameter* norm_;
  size_t windows_;
  size_t states_;
  size_t recent_;
};

}  // namespace inphase
