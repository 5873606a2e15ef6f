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

  /// The ranks that compute a block together all get the same answer.
  bool keep_next_block();

 private:
  int64_t room() const;

  const Mesh& mesh_;
  at::Device device_;
  Recompute recompute_;
  int64_t capacity_ = 0;
  int64_t reserved_ = 0;
  int64_t largest_block_ = 0;
  int64_t room_before_ = 0;
};

}  // namespace inphase
