#pragma once

#include <functional>

#include "checkpoint/live_weights.h"
#include "rl/group.h"

namespace inphase {

/// One row of the data set: a whole conversation for SFT, or a prompt for RL.
struct Row {
  Tokens tokens;
  std::vector<uint8_t> loss_mask;
  int64_t max_new_tokens = 0;
  std::vector<float> weights;  // for each token, a factor of its loss; empty means 1
};

struct Requests {
  std::vector<Turn> turns;
  int64_t episodes = 0;  // that have not ended
};

/// Hands answers to their episodes, and returns what those have asked since the last call. If that
/// is nothing, it may first wait for a moment.
using Conversation = std::function<Requests(const std::vector<Answer>& answers)>;

/// A caller's second look at a step's samples. Each list is empty, or has a value for each sample.
struct Review {
  std::vector<bool> removed;
  std::vector<double> rewards;
  std::vector<double> shaped_rewards;  // they replace the comparison within groups
};

/// By name, float32 tensors on the host with a value for each target of some samples.
using PerTarget = std::map<std::string, Tensor>;

/// What sampling asks of the caller, who has the text, so that rewards and episodes can run while
/// it goes on. Every call comes on the caller's thread.
struct RolloutHooks {
  // On every rank:
  std::function<std::vector<Row>(const std::vector<int64_t>& indices)> rows;
  std::function<bool()> should_stop;

  // On the first rank of the replica that sampled the group, perhaps while others are sampled:
  std::function<void(const Group& group)> submit;
  std::function<void(int64_t id)> withdraw;
  /// Those that are ready, each once. If any is awaited, it may first wait for a moment.
  std::function<std::vector<Verdict>(const std::vector<int64_t>& awaited)> verdicts;

  // Optional. All ranks must have the same ones, but only the very first calls them.

  /// Episodes take the place of plain sampling. Either the run's own sampler answers them, through
  /// `converse`, or engines elsewhere do while the run goes on, with the weights that it publishes.
  std::function<void(const std::vector<Group>& groups)> start_episodes;
  Conversation converse;
  std::function<void(int64_t version, std::shared_ptr<WeightSnapshot> weights)> publish_weights;
  std::function<std::vector<Sample>(int64_t group)> finish_episodes;  // waits for them
  std::function<void(int64_t group)> drop_episodes;

  /// The ids of at most `count` unfinished groups to carry on, and of those that stay behind.
  using Choice = std::pair<std::vector<int64_t>, std::vector<int64_t>>;
  std::function<Choice(const std::vector<Group>& groups, int64_t count)> choose_buffered;
};

}  // namespace inphase
