#pragma once

#include "ops/quantised.h"

namespace inphase {

/// Whether a model has its vision tower, and whether that learns.
enum class Vision { kNone, kFrozen, kTrained };

/// What a run adds to the published model, apart from an adapter.
struct Tuning {
  ops::Quantisation quantisation;  // of the linear layers inside blocks
  bool quantise_only_experts = false;
  bool widens = false;  // frozen weights are held in the model's dtype, even if they are quantised

  double balance_loss_coef = 0;
  double selection_bias_rate = 0;
  double indexer_loss_coef = 0;  // without it, indexers do not learn

  bool has_mtp_head = false;  // the model's MTP head is loaded
  double mtp_loss_coef = 0;   // without it, that head does not learn

  Vision vision = Vision::kNone;

  /// "none", "int4", "int4-experts", "fp8" or "mxfp8".
  void set_quantisation(const std::string& name, int64_t int4_group);

  /// The minimal tuning that declares all of a checkpoint's tensors.
  static Tuning with_mtp_head(bool has_mtp_head) { return {.has_mtp_head = has_mtp_head}; }

  /// For a model that scores or judges the same sequences as this one.
  Vision vision_beside() const { return vision == Vision::kNone ? vision : Vision::kFrozen; }

  bool needs_expert_load() const { return balance_loss_coef > 0 || selection_bias_rate > 0; }
  bool needs_row_counts() const { return needs_expert_load() || indexer_loss_coef > 0; }
};

}  // namespace inphase
