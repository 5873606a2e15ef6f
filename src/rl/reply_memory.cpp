#include "rl/reply_memory.h"

#include "rl/replicas.h"

namespace inphase {
namespace {

// Rows recur every epoch, so a full memory keeps the tokens that it has rather than evicting them.
constexpr int64_t kMostTokens = int64_t{1} << 26;

}  // namespace

void ReplyMemory::remember(const Group& group, int64_t longest_reply) {
  Entry& entry = by_row_[group.row];
  for (const Tokens& reply : entry.replies.tokens) {
    tokens_ -= std::ssize(reply);
  }
  entry = {group.holder, {longest_reply}};
  for (const Sample& sample : group.samples) {
    const int64_t length = std::ssize(sample.reply.tokens);
    if (keeps_tokens_ && tokens_ + length <= kMostTokens) {
      entry.replies.tokens.push_back(sample.reply.tokens);
      tokens_ += length;
    }
  }
}

std::vector<std::shared_ptr<const EarlierReplies>> ReplyMemory::recall(
    const std::vector<Group>& groups) const {
  Held<std::vector<Tokens>> tokens;
  if (keeps_tokens_) {
    for (int64_t place = 0; place < std::ssize(groups); ++place) {
      const auto found = by_row_.find(groups[place].row);
      if (found != by_row_.end() && found->second.holder == mesh_.replicas.rank()) {
        tokens[place] = found->second.replies.tokens;
      }
    }
    tokens = deliver(mesh_.replicas, std::move(tokens), [&](int64_t place) {
      return Range{groups[place].holder, 1};
    });
  }
  std::vector<std::shared_ptr<const EarlierReplies>> recalled;
  for (int64_t place = 0; place < std::ssize(groups); ++place) {
    if (holds(mesh_, groups[place])) {
      const auto found = by_row_.find(groups[place].row);
      recalled.push_back(found == by_row_.end()
                             ? nullptr
                             : std::make_shared<const EarlierReplies>(EarlierReplies{
                                   found->second.replies.longest, std::move(tokens[place])}));
    }
  }
  return recalled;
}

}  // namespace inphase
