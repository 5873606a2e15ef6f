#pragma once

#include <optional>

#include "checkpoint/checksums.h"
#include "checkpoint/export.h"
#include "checkpoint/shards.h"

namespace inphase {

/// A run's progress. With the tensors, this is all that the next step depends on.
struct RunState {
  int64_t step = 0;
  int64_t updates = 0;  // optimizer updates applied; a skipped one does not count
  int64_t epoch = 0;
  int64_t rows_done = 0;  // in this epoch
  int64_t ranks = 1;      // the number of ranks that wrote the checkpoint
  bool random_weights = false;
  double lora_alpha = 0;  // 0 without an adapter
  std::optional<Int4Training> int4;
  int64_t keep = 0;      // how many checkpoints the run was told to keep; 0 is all
  bool interim = false;  // saved by the timer, not on a step interval
  std::string metadata;  // kept for the caller, and never read here
};

/// One saved step: state.json, and tensors in the published names and shapes. See
/// docs/checkpoints.md for the format.
class Checkpoint {
 public:
  /// Reads and verifies state.json. Throws DamagedCheckpoint, or refuses a later format.
  explicit Checkpoint(Path folder);

  /// What `Saving` puts into a folder: each rank's tensors, and at last the state.
  static void add_tensors(CheckpointWriter& writer, const RunState& state, Model& model,
                          const std::vector<SavedTensor>& optimizer);
  static void write_state(const Path& folder, const RunState& state, const Json& checksums);

  /// Reads one rank's share of the files, and throws DamagedCheckpoint if any has changed.
  void verify(int64_t rank, int64_t ranks) const;

  /// Whether the folder holds anything that was not saved with it.
  bool holds_other_files() const;

  const Path& folder() const { return folder_; }
  const RunState& state() const { return state_; }

  /// The trained weights, with any adapter merged in. `source` is where the run started.
  WeightSource weights(const ModelFolder& source) const;
  std::optional<Adapter> adapter() const;

  /// It does if the tower was trained, or if the weights were random and the tower was in use.
  bool holds_vision_tower() const;

  /// Verifies the weights and exports them as a model folder, in INT4 if they were trained so.
  void export_to(const Path& destination, const ModelFolder& start, ExportOptions options) const;

  /// Verifies and exports only the adapter. `model_name` names the base model in its config.
  void export_adapter(const Path& destination, const ModelFolder& source,
                      const std::string& model_name) const;

  StoredShards masters() const;
  StoredShards moments() const;

  /// Loads this rank's shards, under any layout, into a model that was declared from `source`.
  /// `Parameter::publish` must follow.
  void restore(const ModelFolder& source, Model& model,
               const std::vector<SavedTensor>& optimizer) const;

 private:
  void verify_masters() const;
  void require_a_place_for_all(const StoredShards& masters, const ModelFolder& source,
                               const LoraOptions& lora) const;

  Path folder_;
  RunState state_;
  std::map<std::string, std::string> checksums_;  // by the files' names; none in version 1
};

}  // namespace inphase
