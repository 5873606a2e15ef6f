#pragma once

#include <optional>

#include "checkpoint/export.h"
#include "checkpoint/pieces.h"

namespace inphase {

/// Where a run stands. With the tensors, this is all that the next step depends on.
struct RunState {
  int64_t step = 0;
  int64_t updates = 0;  // optimizer updates applied; a skipped one does not count
  int64_t epoch = 0;
  int64_t rows_done = 0;  // in this epoch
  int64_t ranks = 1;      // that wrote the checkpoint
  bool random_weights = false;
  double lora_alpha = 0;  // 0 without an adapter
  std::optional<Int4Training> int4;
  std::string notes;  // kept for the caller, and never read here
};

/// One saved step: state.json, and tensors in the published names and shapes. See
/// docs/checkpoints.md for the format.
class Checkpoint {
 public:
  explicit Checkpoint(Path folder);

  /// Writes `out`/checkpoints/step-N atomically, then removes all but the last `keep` (0: none).
  /// All ranks call it, and write to one file system. Each may add files to the unfinished folder.
  static void save(const Path& out, const RunState& state, Model& model,
                   const std::vector<SavedTensor>& optimizer, int64_t keep,
                   const std::function<void(const Path& folder)>& add_files);
  static std::optional<Checkpoint> latest(const Path& out);

  const Path& folder() const { return folder_; }
  const RunState& state() const { return state_; }

  /// The trained weights, with any adapter merged in. `source` is where the run started.
  WeightSource weights(const ModelFolder& source) const;
  std::optional<Adapter> adapter() const;

  /// Those weights as a model folder, in INT4 if they were trained so.
  void export_to(const Path& destination, const ModelFolder& source, ExportOptions options) const;

  StoredPieces masters() const;
  StoredPieces moments() const;

  /// Into this rank's part of a model from `source`, under any layout. `Parameter::publish` must
  /// follow.
  void restore(const ModelFolder& source, Model& model,
               const std::vector<SavedTensor>& optimizer) const;

 private:
  void require_a_place_for_all(const StoredPieces& masters, const ModelFolder& source,
                               const LoraOptions& lora) const;

  Path folder_;
  RunState state_;
};

}  // namespace inphase
