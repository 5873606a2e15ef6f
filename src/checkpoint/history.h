#pragma once

#include "checkpoint/run_state.h"

// The checkpoints of one run, which lie in `out`/checkpoints.
namespace inphase {

Path checkpoint_folder(const Path& out, int64_t step);

/// The checkpoints' folders, newest first.
std::vector<Path> list_checkpoints(const Path& out);

/// The newest checkpoint with a valid state.json; other files are not read. Throws if every
/// checkpoint is damaged.
std::optional<Checkpoint> latest_checkpoint(const Path& out);

struct Resumption {
  std::optional<Checkpoint> checkpoint;
  std::vector<std::string> remarks;  // one for each damaged checkpoint that was set aside
};

/// Finds the newest checkpoint whose files all match their checksums, and renames any newer ones.
/// If all are damaged, it throws and changes nothing. All ranks call it, and each verifies some
/// files.
Resumption find_sound_checkpoint(const Path& out, const Mesh& mesh);

/// Those that pruning under `keep` removes once there are enough newer ones.
std::vector<Checkpoint> prunable_checkpoints(const Path& out, int64_t keep);

/// Removes superseded interim checkpoints, and regular ones beyond the last `keep` (0 keeps all).
/// It spares any that was saved under a larger `keep`, or that holds a user's file.
void prune_checkpoints(const Path& out, int64_t keep);

}  // namespace inphase
