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
  Images images;
  std::string grammar;  // of a prompt's replies
};

inline void to_json(Json& json, const Row& row) {
  json = Json::array({to_bytes(row.tokens), to_bytes(row.loss_mask), row.max_new_tokens,
                      to_bytes(row.weights), row.images});
}

inline void from_json(const Json& json, Row& row) {
  row = {from_bytes<int32_t>(json[0]), from_bytes<uint8_t>(json[1]), json[2].get<int64_t>(),
         from_bytes<float>(json[3]), json[4].get<Images>()};
}

struct Requests {
  std::vector<Turn> turns;
  int64_t episodes = 0;  // episodes that are still running
};

/// Delivers answers to their episodes, and returns the requests made since the last call. It may
/// block briefly if there are none.
using Conversation = std::function<Requests(const std::vector<Answer>& answers)>;

/// Hooks' overrides for a step's samples. Each list is empty, or has one value per sample.
struct Review {
  std::vector<bool> removed;
  std::vector<double> rewards;
  std::vector<double> shaped_rewards;  // used in place of the group baseline's result
};

/// Named float32 host tensors, each with one value per target token.
using PerTarget = std::map<std::string, Tensor>;

/// Callbacks into the caller, which owns the text, so that rewards and episodes overlap with
/// sampling. All are called on the caller's thread.
struct RolloutHooks {
  // On every rank:
  std::function<std::vector<Row>(const std::vector<int64_t>& indices)> rows;  // its replica's
  std::function<bool()> should_stop;

  // On the first rank of the replica that holds the group, perhaps while others are sampled:
  std::function<void(const Group& group)> submit;
  std::function<void(int64_t id)> withdraw;
  /// Returns each finished verdict once. It may block briefly if `awaited` is not empty.
  std::function<std::vector<Verdict>(const std::vector<int64_t>& awaited)> verdicts;

  // Optional. All ranks must set the same hooks, but only rank 0 calls them.

  /// Episodes replace plain sampling. They are served either by the run's own sampler, through
  /// `converse`, or asynchronously by external engines, which `publish_weights` updates.
  std::function<void(const std::vector<Group>& groups)> start_episodes;
  Conversation converse;
  std::function<void(int64_t version, std::shared_ptr<WeightSnapshot> weights)> publish_weights;
  std::function<std::vector<Sample>(int64_t group)> finish_episodes;  // waits for them
  std::function<void(int64_t group)> drop_episodes;

  /// The ids of at most `count` unfinished groups to resume, and of those left in the buffer.
  using Choice = std::pair<std::vector<int64_t>, std::vector<int64_t>>;
  std::function<Choice(const std::vector<Group>& groups, int64_t count)> choose_buffered;
};

}  // namespace inphase
