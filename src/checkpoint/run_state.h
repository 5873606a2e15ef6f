#pragma once

#include <optional>

#include "checkpoint/export.h"

namespace inphase {

/// Where a run stands. With the tensors, this is all that the next step depends on.
struct RunState {
  int64_t step = 0;
  int64_t updates = 0;  // optimizer updates applied; a skipped one does not count
  int64_t epoch = 0;
  int64_t rows_done = 0;  // in this epoch
  bool random_weights = false;
  double lora_alpha = 0;  // 0 without an adapter
  std::string notes;      // kept for the caller, and never read here
};

/// A tensor of the optimizer's, under its name in a checkpoint.
struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// One saved step: state.json, and tensors in the published names and shapes. See
/// docs/checkpoints.md for the format.
class Checkpoint {
 public:
  explicit Checkpoint(Path folder);

  /// Writes `out`/checkpoints/step-N atomically, then removes all but the last `keep` (0: none).
  static void save(const Path& out, const RunState& state, Model& model,
                   const std::vector<NamedTensor>& optimizer, int64_t keep);
  static std::optional<Checkpoint> latest(const Path& out);

  const Path& folder() const { return folder_; }
  const RunState& state() const { return state_; }

  /// The trained weights, with any adapter merged in. `source` is where the run started.
  WeightSource weights(const ModelFolder& source) const;
  std::optional<Adapter> adapter() const;

  void restore(Model& model, const std::vector<NamedTensor>& optimizer) const;

 private:
  WeightSource masters() const;
  void require_a_place_for_all(const std::vector<SectionRef>& sections) const;

  Path folder_;
  RunState state_;
};

}  // namespace inphase
