#pragma once

#include "checkpoint/run_state.h"

// The checkpoints of one run, which lie in `out`/checkpoints.
namespace inphase {

Path checkpoint_folder(const Path& out, int64_t step);

/// Their folders, the newest first.
std::vector<Path> list_checkpoints(const Path& out);

/// The newest whose state.json is sound; its other files are not read. Refuses a run in which every
/// checkpoint is damaged.
std::optional<Checkpoint> latest_checkpoint(const Path& out);

struct Resumption {
  std::optional<Checkpoint> checkpoint;
  std::vector<std::string> remarks;  // one for each damaged checkpoint that was set aside
};

/// Finds the newest checkpoint whose files all match their checksums, and renames any newer ones.
/// If every one is damaged, it refuses and changes nothing. All ranks call it, and share the
/// reading.
Resumption find_sound_checkpoint(const Path& out, const Mesh& mesh);

/// Removes interim checkpoints that have been overtaken, and regular ones beyond the last `keep`
/// (0: none). One that was saved under a more generous `keep`, or holds a user's file, stays.
void prune_checkpoints(const Path& out, int64_t keep);

}  // namespace inphase
