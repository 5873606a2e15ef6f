#pragma once

#include <deque>

#include "checkpoint/shards.h"
#include "rl/group.h"

namespace inphase {

/// The groups that carry over from one step to later ones. It is identical on all ranks.
struct Buffer {
  /// Returns an empty buffer if the checkpoint has none.
  static Buffer read(const Path& folder);
  void write(CheckpointWriter& writer) const;

  int64_t size() const { return std::ssize(unfinished) + under_way(); }
  int64_t under_way() const { return std::ssize(ended) + std::ssize(playing); }

  std::deque<Group> unfinished;  // their replies are partial or not yet started
  std::deque<Group> ended;       // sampled but not yet scored, in order of completion
  std::deque<Group> playing;     // their episodes are running; checkpoints save them as unfinished
};

}  // namespace inphase
