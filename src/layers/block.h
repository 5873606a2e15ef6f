#pragma once

#include <memory>

#include "layers/context.h"
#include "layers/norm.h"
#include "ops/batch.h"
#include "parallel/collectives.h"

namespace inphase {

/// What training a branch takes on one rank, for planning a layout.
struct BranchCosts {
  int64_t kept_values = 0;  // for each row, in the model's dtype, from the forward pass
  int64_t kept_bytes = 0;   // the same for what has a dtype of its own

  // Under CP, in the forward pass:
  int64_t exchanged_values = 0;  // for each row, all to all
  int64_t halo_values = 0;       // for each microbatch, to every other rank
  int64_t state_bytes = 0;       // the same
};

/// A branch off the residual stream: a sequence mixer or a feed-forward network.
class Branch {
 public:
  virtual ~Branch() = default;

  /// Returns the branch's function of x, plus `residual` if that is defined. Under TP it is this
  /// rank's part of a sum. Only a sampler passes a cache.
  virtual Tensor forward(const Tensor& x, const Tensor& residual, const ops::Batch& batch,
                         const Cache* cache) const = 0;

  /// Whether it can run a batch for which `is_decode_step()` holds, in bfloat16 on a GPU.
  virtual bool has_decode_kernels() const = 0;

  virtual BranchCosts costs() const = 0;
};

/// The unit that the trainer runs, keeps or recomputes: a pre-norm residual step.
class Block {
 public:
  /// Its unit is all parameters that were declared since the last one.
  Block(const LayerContext& context, RmsNorm norm, std::unique_ptr<Branch> branch)
      : mesh_(&context.mesh),
        unit_(context.parameters.close_unit()),
        norm_(norm),
        branch_(std::move(branch)) {}

  const Unit& unit() const { return unit_; }
  const Branch& branch() const { return *branch_; }

  /// hidden is this rank's rows of the residual stream.
  Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache) const {
    const Gathered weights(unit_);
    const auto [normed, residual] = norm_.forward(hidden);
    if (mesh_->tp.size() == 1) {
      return branch_->forward(normed, residual, batch, cache);
    }
    const Tensor x = enter_branch(*mesh_, normed, batch.tokens.size(0));
    return residual + leave_branch(*mesh_, branch_->forward(x, {}, batch, cache));
  }

  bool has_decode_kernels() const { return branch_->has_decode_kernels(); }

 private:
  const Mesh* mesh_;
  Unit unit_;
  RmsNorm norm_;
  std::unique_ptr<Branch> branch_;
};

}  // namespace inphase
