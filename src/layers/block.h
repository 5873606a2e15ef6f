#pragma once

#include <memory>

#include "layers/branch_ends.h"
#include "layers/context.h"
#include "layers/gathered.h"
#include "layers/hyper_connection.h"
#include "ops/batch.h"
#include "parallel/collectives.h"

namespace inphase {

/// What training a branch takes on one rank, for planning a layout.
struct BranchCosts {
  int64_t kept_values = 0;  // for each row, in the model's dtype, from the forward pass
  int64_t kept_bytes = 0;   // the same for what has a dtype of its own

  int64_t key_products = 0;  // attention's multiply-adds for each row and key
  int64_t most_keys = 0;     // that a row attends to; 0 is all before it

  // Under CP, in the forward pass:
  int64_t exchanged_values = 0;         // for each row, all to all
  int64_t halo_values = 0;              // for each microbatch, to every other rank
  int64_t state_bytes = 0;              // the same
  int64_t gathered_values = 0;          // for each row, to every other rank
  int64_t gathered_forward_values = 0;  // the same, for what gets no gradient

  int64_t expert_bytes = 0;  // under EP: for each row, there and back, if routing is even
};

/// A branch off the residual stream: a sequence mixer or a feed-forward network.
class Branch {
 public:
  virtual ~Branch() = default;

  /// Returns the branch's function of its normed input, plus the residual if there is one. Under TP
  /// it is this rank's part of a sum. Only a sampler passes a cache.
  virtual Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const = 0;

  /// Whether it can run a batch for which `is_decode_step()` holds, in bfloat16 on a GPU.
  virtual bool has_decode_kernels() const = 0;

  /// Whether a row's result has the same bits in any batch, with exact numerics.
  virtual bool can_be_exact() const { return true; }

  virtual BranchCosts costs() const = 0;
};

/// The unit that the trainer runs, keeps or recomputes: a pre-norm residual step.
class Block {
 public:
  /// Its unit is all parameters that were declared since the last one.
  Block(const LayerContext& context, RmsNorm norm, std::unique_ptr<Branch> branch,
        std::optional<HyperConnection> connection = {})
      : mesh_(&context.mesh),
        unit_(context.parameters.close_unit()),
        norm_(norm),
        branch_(std::move(branch)),
        connection_(std::move(connection)) {}

  const Unit& unit() const { return unit_; }
  const RmsNorm& norm() const { return norm_; }
  const Branch& branch() const { return *branch_; }

  /// hidden is this rank's rows of the residual stream, or of several side by side.
  Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache,
                 NormRelay* relay = nullptr) const {
    const Gathered weights(unit_);
    if (connection_) {
      return connection_->forward(hidden, [&](const Tensor& x) {
        return run_branch(norm_.forward(x).normed, batch, cache);
      });
    }
    if (mesh_->tp.size() == 1) {
      BranchEnds ends(norm_, hidden, relay);
      return branch_->forward(ends, batch, cache);
    }
    const auto [normed, residual] = norm_.forward(hidden);
    return residual + run_branch(normed, batch, cache);
  }

  bool has_decode_kernels() const { return branch_->has_decode_kernels(); }

 private:
  Tensor run_branch(const Tensor& normed, const ops::Batch& batch, const Cache* cache) const {
    BranchEnds ends(enter_branch(*mesh_, normed, batch.tokens.size(0)));
    return leave_branch(*mesh_, branch_->forward(ends, batch, cache));
  }

  const Mesh* mesh_;
  Unit unit_;
  RmsNorm norm_;
  std::unique_ptr<Branch> branch_;
  std::optional<HyperConnection> connection_;
};

/// Null for a place outside the list.
inline const Unit* unit_at(std::span<const Block> blocks, int64_t place) {
  return place >= 0 && place < std::ssize(blocks) ? &blocks[place].unit() : nullptr;
}

/// Runs the blocks one after another.
inline Tensor run_blocks(std::span<const Block> blocks, Tensor hidden, const ops::Batch& batch,
                         const Cache* cache) {
  // A split norm rounds at another point than training does.
  const bool splits_norms = batch.is_decode_step() && batch.numerics == ops::Numerics::kFast;
  NormRelay relay;
  Prefetch prefetch(blocks.front().unit());
  for (int64_t index = 0; index < std::ssize(blocks); ++index) {
    const Gathered weights(prefetch, unit_at(blocks, index + 1));
    relay.next = index + 1 < std::ssize(blocks) ? &blocks[index + 1].norm() : nullptr;
    hidden = blocks[index].forward(hidden, batch, cache, splits_norms ? &relay : nullptr);
  }
  return hidden;
}

}  // namespace inphase
