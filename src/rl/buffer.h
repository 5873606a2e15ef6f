#pragma once

#include <deque>

#include "checkpoint/shards.h"
#include "rl/group.h"

namespace inphase {

/// The groups that one step leaves to later ones. All ranks hold the same.
struct Buffer {
  /// What a checkpoint's folder holds of it, which may be nothing.
  static Buffer read(const Path& folder);
  void write(CheckpointWriter& writer) const;

  int64_t size() const { return std::ssize(unfinished) + under_way(); }
  int64_t under_way() const { return std::ssize(ended) + std::ssize(playing); }

  std::deque<Group> unfinished;  // with replies to begin or to carry on
  std::deque<Group> ended;       // in the order in which they did, and not yet judged
  std::deque<Group> playing;     // their episodes have started; a checkpoint has them as unfinished
};

}  // namespace inphase
