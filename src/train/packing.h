#pragma once

#include <span>

#include "core/grammar.h"
#include "models/model.h"
#include "ops/rows.h"
#include "ops/token_masks.h"

namespace inphase {

inline constexpr int64_t kMicrobatchTokens = 8192;  // where no size is given or planned

/// One sequence to score or train on.
struct Example {
  Tokens tokens;
  std::vector<uint8_t> loss_mask;  // whether each token is a target; empty means all but the first

  /// Neighbouring examples that agree on their first `shared_tokens` tokens compute them once.
  int64_t shared_tokens = 0;

  /// The experts to replay for each token but the last, as `Reply::routes` has them; or empty.
  std::span<const int16_t> routes;

  /// Keeps it in the microbatch of the example before it. Only `pack_own` keeps them on one rank.
  bool joins_previous = false;

  Images images;

  /// A target that was sampled under a grammar is scored among the tokens that this allowed.
  std::vector<Constraint> constraints;
  const Grammars* grammars = nullptr;

  bool is_target(size_t index) const {
    return index > 0 && (loss_mask.empty() || loss_mask[index] != 0);
  }
  int64_t target_count() const;
  int64_t last_target() const;  // there must be one
};

/// Examples packed into one forward pass. Targets are numbered over the examples that were packed
/// together, and each microbatch holds a consecutive run of them.
struct Microbatch {
  ops::Batch batch;
  int64_t first_target = 0;
  int64_t numbered_targets = 0;
  bool of_own_share = false;  // each rank of DP numbers only its own targets
  int64_t step_targets = 0;   // of all microbatches on all ranks
  Tensor targets;             // int32: the tokens to predict
  Tensor target_rows;  // int64: the rows that predict them; undefined if that is every row in order
  std::shared_ptr<const RowAdapters> target_adapters;  // `batch.adapters`, for those rows
  Tensor mtp_loss;  // float32 [1], to which the MTP head adds; undefined unless it learns
  ops::TokenMasks target_masks;

  int64_t rows() const { return batch.tokens.size(0); }
  Tensor select_target_rows(const Tensor& hidden) const {
    return target_rows.defined() ? ops::take_rows(hidden, target_rows) : hidden;
  }
};

/// Packs examples, in order, into microbatches of at most `max_rows` rows. A longer example gets
/// one to itself, with any that join it. Tokens from an example's last target on are never inputs,
/// and take no row.
///
/// Every rank passes all examples of a step, and gets its own share: of the examples under DP, and
/// of each microbatch's rows under CP. Ranks that run in lockstep are padded with empty
/// microbatches.
std::vector<Microbatch> pack(const Model& model, std::span<const Example> examples,
                             int64_t max_rows);

/// The same, but each rank of DP passes only its own examples. All ranks must call it.
std::vector<Microbatch> pack_own(const Model& model, std::span<const Example> examples,
                                 int64_t max_rows);

/// The rows that each example adds to those before it. Refuses what `pack` would.
std::vector<int64_t> added_rows(const Model& model, std::span<const Example> examples);

/// Cuts a list into `count` consecutive runs, whose sizes have about equal sums.
std::vector<Range> even_runs(std::span<const int64_t> sizes, int64_t count);

}  // namespace inphase
