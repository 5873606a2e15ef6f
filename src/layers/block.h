#pragma once

#include <memory>

#include "layers/context.h"
#include "layers/norm.h"
#include "ops/batch.h"

namespace inphase {

/// A branch off the residual stream: a sequence mixer or a feed-forward network.
class Branch {
 public:
  virtual ~Branch() = default;

  /// Returns `residual` plus the branch's function of x. Only a sampler passes a cache.
  virtual Tensor forward(const Tensor& x, const Tensor& residual, const ops::Batch& batch,
                         const Cache* cache) const = 0;

  /// Whether it can run a batch for which `is_decode_step()` holds, in bfloat16 on a GPU.
  virtual bool has_decode_kernels() const = 0;
};

/// The unit that the trainer runs, keeps or recomputes: a pre-norm residual step.
class Block {
 public:
  Block(RmsNorm norm, std::unique_ptr<Branch> branch) : norm_(norm), branch_(std::move(branch)) {}

  /// hidden is [rows, hidden width].
  Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache) const {
    const auto [normed, residual] = norm_.forward(hidden);
    return branch_->forward(normed, residual, batch, cache);
  }

  bool has_decode_kernels() const { return branch_->has_decode_kernels(); }

 private:
  RmsNorm norm_;
  std::unique_ptr<Branch> branch_;
};

}  // namespace inphase
