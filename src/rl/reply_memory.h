#pragma once

#include <unordered_map>

#include "rl/group.h"

namespace inphase {

/// What each row's replies were when it was last sampled. That says which groups to start first,
/// and gives drafts. It only bears on speed, so no checkpoint holds it.
class ReplyMemory {
 public:
  /// Without `keeps_tokens`, only the length of the longest reply.
  void remember(const Group& group, bool keeps_tokens);

  /// Null for a row that it has not seen.
  std::shared_ptr<const EarlierReplies> recall(int64_t row) const;

 private:
  std::unordered_map<int64_t, std::shared_ptr<const EarlierReplies>> by_row_;
  int64_t tokens_ = 0;
};

}  // namespace inphase
