#pragma once

#include <memory>

#include "layers/branch_ends.h"
#include "layers/context.h"
#include "layers/gathered.h"
#include "layers/row_adapters.h"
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

  int64_t tp_gathered_bytes = 0;   // under TP: for each row, to every other rank
  int64_t sp_gathered_values = 0;  // under SP: for each row of the stream, to every other rank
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

/// Replaces the norm before a branch and the sum after it, where a model does more there.
class Connection {
 public:
  using RunBranch = std::function<Tensor(const Tensor& input)>;

  virtual ~Connection() = default;

  virtual Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache,
                         const RunBranch& branch) const = 0;
  virtual bool has_decode_kernels() const { return true; }

  /// Adds what it takes beyond the streams themselves.
  virtual void add_costs(BranchCosts& /*costs*/) const {}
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

  Block(const LayerContext& context, std::unique_ptr<Connection> connection,
        std::unique_ptr<Branch> branch)
      : mesh_(&context.mesh),
        unit_(context.parameters.close_unit()),
        branch_(std::move(branch)),
        connection_(std::move(connection)) {}

  const Unit& unit() const { return unit_; }
  const RmsNorm* norm() const { return norm_ ? &*norm_ : nullptr; }  // null with a connection
  const Branch& branch() const { return *branch_; }

  /// hidden is this rank's rows of the residual stream, or of several side by side.
  Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache,
                 NormRelay* relay = nullptr) const {
    const ActiveAdapters adapters(batch.adapters);
    const Gathered weights(unit_);
    if (!norm_) {
      return connection_->forward(hidden, batch, cache,
                                  [&](const Tensor& x) { return run_branch(x, batch, cache); });
    }
    if (mesh_->tp.size() == 1) {
      BranchEnds ends(*norm_, hidden, relay);
      return branch_->forward(ends, batch, cache);
    }
    const auto [normed, residual] = norm_->forward(hidden);
    return residual + run_branch(normed, batch, cache);
  }

  /// Runs the forward pass again, for the backward pass alone: the result's values may be unset.
  Tensor recompute(const Tensor& hidden, const ops::Batch& batch) const {
    if (!skips_output_when_recomputed()) {
      return forward(hidden, batch, nullptr);
    }
    const ActiveAdapters adapters(batch.adapters);
    const Gathered weights(unit_);
    BranchEnds ends(*norm(), hidden, nullptr);
    ends.record_only();
    return branch_->forward(ends, batch, nullptr);
  }

  /// A connection, or TP's sum, reads the branch's result.
  bool skips_output_when_recomputed() const { return norm_ && mesh_->tp.size() == 1; }

  bool has_decode_kernels() const {
    return branch_->has_decode_kernels() && (!connection_ || connection_->has_decode_kernels());
  }

  BranchCosts costs() const {
    BranchCosts costs = branch_->costs();
    if (connection_) {
      connection_->add_costs(costs);
    }
    return costs;
  }

 private:
  Tensor run_branch(const Tensor& normed, const ops::Batch& batch, const Cache* cache) const {
    BranchEnds ends(enter_branch(*mesh_, normed, batch.tokens.size(0)));
    return leave_branch(*mesh_, branch_->forward(ends, batch, cache));
  }

  const Mesh* mesh_;
  Unit unit_;
  std::optional<RmsNorm> norm_;
  std::unique_ptr<Branch> branch_;
  std::unique_ptr<Connection> connection_;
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
    relay.next = index + 1 < std::ssize(blocks) ? blocks[index + 1].norm() : nullptr;
    hidden = blocks[index].forward(hidden, batch, cache, splits_norms ? &relay : nullptr);
  }
  batch.shared_picks.clear();
  return hidden;
}

}  // namespace inphase
