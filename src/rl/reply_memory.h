#pragma once

#include <unordered_map>

#include "rl/group.h"

namespace inphase {

/// Each row's replies from the last time it was sampled, used to start long groups first and to
/// draft tokens. It affects only speed, so checkpoints omit it.
class ReplyMemory {
 public:
  /// Without `keeps_tokens`, stores only the length of the longest reply.
  void remember(const Group& group, bool keeps_tokens);

  /// Null for a row that it has not seen.
  std::shared_ptr<const EarlierReplies> recall(int64_t row) const;

 private:
  std::unordered_map<int64_t, std::shared_ptr<const EarlierReplies>> by_row_;
  int64_t tokens_ = 0;
};

}  // namespace inphase
