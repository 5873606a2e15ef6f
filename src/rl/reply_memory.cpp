#include "rl/reply_memory.h"

namespace inphase {
namespace {

// Rows recur every epoch, so a full memory keeps the tokens that it has rather than evicting them.
constexpr int64_t kMostTokens = int64_t{1} << 26;

}  // namespace

void ReplyMemory::remember(const Group& group, bool keeps_tokens) {
  std::shared_ptr<const EarlierReplies>& entry = by_row_[group.row];
  if (entry) {
    for (const Tokens& reply : entry->tokens) {
      tokens_ -= std::ssize(reply);
    }
  }
  EarlierReplies earlier;
  for (const Sample& sample : group.samples) {
    const int64_t length = std::ssize(sample.reply.tokens);
    earlier.longest = std::max(earlier.longest, length);
    if (keeps_tokens && tokens_ + length <= kMostTokens) {
      earlier.tokens.push_back(sample.reply.tokens);
      tokens_ += length;
    }
  }
  entry = std::make_shared<const EarlierReplies>(std::move(earlier));
}

std::shared_ptr<const EarlierReplies> ReplyMemory::recall(int64_t row) const {
  const auto found = by_row_.find(row);
  return found == by_row_.end() ? nullptr : found->second;
}

}  // namespace inphase
