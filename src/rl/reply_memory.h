#pragma once

#include <unordered_map>

#include "parallel/mesh.h"
#include "rl/group.h"

namespace inphase {

/// Each row's replies from the last time it was sampled, used to start long groups first and to
/// draft tokens. It affects only speed, so checkpoints omit it. All ranks make the same calls. Each
/// knows every row's longest reply, but the tokens stay with the replica that sampled them.
class ReplyMemory {
 public:
  /// Without `keeps_tokens`, it stores only lengths.
  ReplyMemory(const Mesh& mesh, bool keeps_tokens) : mesh_(mesh), keeps_tokens_(keeps_tokens) {}

  void remember(const Group& group, int64_t longest_reply);

  /// For each of the groups that this rank holds. Null for a row that it has not seen.
  std::vector<std::shared_ptr<const EarlierReplies>> recall(const std::vector<Group>& groups) const;

 private:
  struct Entry {
    int64_t holder = 0;
    EarlierReplies replies;
  };

  const Mesh& mesh_;
  bool keeps_tokens_;
  std::unordered_map<int64_t, Entry> by_row_;
  int64_t tokens_ = 0;
};

}  // namespace inphase
