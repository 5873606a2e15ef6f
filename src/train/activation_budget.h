#pragma once

#include "models/model.h"

namespace inphase {

/// Which blocks use activation checkpointing. It does not change the gradient.
enum class Recompute { kNone, kAll, kWhenMemoryIsShort };

/// "none", "all" or "auto".
Recompute parse_recompute(const std::string& name);

/// Decides, block by block, whether there is room to keep the activations.
class ActivationBudget {
 public:
  ActivationBudget(const Model& model, Recompute recompute);

  /// `reserved` is the memory that the pass needs besides stored activations, in bytes.
  void start_pass(int64_t reserved);

  /// Goes by this rank's memory alone, so that no block waits for another host. The bytes of
  /// `passing` tensors, and of the `inputs` of the blocks so far, are in use now, but are
  /// about to leave or count among the reserved ones.
  bool keep_next_block(int64_t passing, int64_t inputs);

  /// After a pass: for each block, whether all ranks that compute it together have kept it.
  /// Recomputing runs collectives, so they must all do it or none.
  std::vector<bool> agree_on_kept() const;

 private:
  bool has_room_for_block(int64_t now, int64_t inputs);
  int64_t room() const;

  const Mesh& mesh_;
  at::Device device_;
  Recompute recompute_;
  int64_t blocks_;
  int64_t capacity_ = 0;
  int64_t reserved_ = 0;
  int64_t largest_block_ = 0;
  int64_t room_before_ = 0;
  std::vector<int64_t> dropped_;  // in this pass, 1 for each block that was not kept
};

}  // namespace inphase
