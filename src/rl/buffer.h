#pragma once

#include <deque>

#include "checkpoint/shards.h"
#include "parallel/mesh.h"
#include "rl/group.h"

namespace inphase {

/// The groups that carry over from one step to later ones. All ranks list the same, and a group's
/// tokens stay with its holder.
struct Buffer {
  /// Returns an empty buffer if the checkpoint has none. It may have been saved under any layout.
  static Buffer read(const Path& folder, const Mesh& mesh);

  /// Each replica's leader writes the groups that it holds.
  void write(CheckpointWriter& writer, const Mesh& mesh) const;

  int64_t size() const { return std::ssize(unfinished) + under_way(); }
  int64_t under_way() const { return std::ssize(ended) + std::ssize(playing); }

  std::deque<Group> unfinished;  // their replies are partial or not yet started
  std::deque<Group> ended;       // sampled but not yet scored, in order of completion
  std::deque<Group> playing;     // their episodes are running; checkpoints save them as unfinished
};

}  // namespace inphase
