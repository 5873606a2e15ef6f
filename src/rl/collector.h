#pragma once

#include "rl/buffer.h"
#include "rl/data_order.h"
#include "rl/options.h"
#include "rl/reply_memory.h"
#include "rl/reward_queue.h"

namespace inphase {

/// Collects the groups of one step. It samples in waves, buffered groups first, and takes groups in
/// order of completion. All ranks run it in lockstep on the same lists of groups, but a group's
/// tokens are only with its holder, a replica of the sampler.
class Collector {
 public:
  /// Advances `state` past the rows that it takes, and leaves surplus groups in `buffer`.
  Collector(Trainer& trainer, const RunOptions& options, const RolloutHooks& hooks,
            RewardQueue& rewards, DataOrder& order, RunState& state, Buffer& buffer,
            ReplyMemory& memory);

  /// Returns the scored groups in data order.
  std::vector<Group> collect();

  const Metrics& metrics() const { return metrics_; }

 private:
  void restart_unusable_groups();
  void restart(Group group);
  bool is_usable(const Group& group) const;
  std::vector<uint8_t> find_unusable(const std::vector<Group*>& groups) const;
  void sample_until(int64_t groups_under_way);
  std::vector<Group> take_buffered(int64_t count);
  void add_rows(std::vector<Group>& wave, int64_t count);
  void place(std::vector<Group>& wave, const std::vector<int64_t>& holders);
  void file_sampled(std::vector<Group> wave, Range own, Sampled sampled);
  void sample(std::vector<Group> wave, int64_t needed, SamplingOptions sampling);
  void play(std::vector<Group> wave, const SamplingOptions& sampling);
  void publish_weights();
  void await_episodes(int64_t ended_groups);
  void finish_episodes(std::vector<Group> groups);
  void judge(int64_t count, std::vector<Group>& kept);
  void settle_leftovers();
  const Mesh& mesh() const { return trainer_.policy().sampling_mesh(); }

  Trainer& trainer_;
  const RunOptions& options_;
  const RolloutHooks& hooks_;
  RewardQueue& rewards_;
  DataOrder& order_;
  RunState& state_;
  Buffer& buffer_;
  ReplyMemory& memory_;
  int64_t waves_ = 0;
  int64_t sampled_tokens_ = 0;  // by this replica
  int64_t dropped_ = 0;
  Metrics metrics_;
};

}  // namespace inphase
