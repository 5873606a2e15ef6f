#include "rl/rollout.h"

#include <algorithm>
#include <cmath>

namespace inphase {
namespace {

int64_t target_count(const Sample& sample) {
  return std::ssize(sample.loss_mask) - std::ranges::count(sample.loss_mask, 0);
}

/// Replies that began under different weights may replay different routes for one prompt.
bool may_route_apart(const Sample& a, const Sample& b) {
  return !a.reply.routes.empty() && a.versions.front() != b.versions.front() &&
         a.prompt == b.prompt;
}

void mask_tokens_before(int64_t version, Sample& sample) {
  for (size_t token = 0; token < sample.versions.size(); ++token) {
    if (sample.versions[token] < version) {
      sample.loss_mask[token] = 0;
    }
  }
}

}  // namespace

Rollout::Rollout(std::vector<Group> groups, const Review& review, bool mask_older_tokens)
    : groups_(std::move(groups)) {
  index();
  for (Group& group : groups_) {
    for (Sample& sample : group.samples) {
      sample.loss_mask.resize(sample.reply.tokens.size(), 1);
      mask_tokens_before(mask_older_tokens ? group.newest_version() : 0, sample);
    }
  }
  const std::vector<double> rewards = episode_rewards();
  for (size_t episode = 0; episode < episodes_.size(); ++episode) {
    for (int64_t index = episodes_[episode].begin; index < episodes_[episode].end(); ++index) {
      Grade& grade = samples_[index]->grade;
      const bool has_failed = std::isnan(rewards[episode]);
      grade.removed = grade.removed || (!review.removed.empty() && review.removed.at(index));
      if (!review.rewards.empty() && !has_failed) {
        grade.reward = review.rewards.at(index);
      }
      if (grade.removed || has_failed) {
        std::ranges::fill(samples_[index]->loss_mask, 0);
      }
    }
  }
}

void Rollout::index() {
  for (Group& group : groups_) {
    members_.push_back({std::ssize(episodes_), 0});
    for (Sample& sample : group.samples) {
      if (members_.back().size == 0 || sample.member != samples_.back()->member) {
        episodes_.push_back({std::ssize(samples_), 0});
        ++members_.back().size;
      }
      ++episodes_.back().size;
      samples_.push_back(&sample);
    }
  }
}

std::vector<double> Rollout::episode_rewards() const {
  std::vector<double> rewards;
  for (const Range& episode : episodes_) {
    double sum = 0;
    for (int64_t index = episode.begin; index < episode.end(); ++index) {
      sum += samples_[index]->grade.reward;
    }
    rewards.push_back(sum / static_cast<double>(episode.size));
  }
  return rewards;
}

std::vector<Range> Rollout::split(int64_t count) const {
  const int64_t episodes = std::ssize(episodes_);
  count = std::min(count, episodes);
  std::vector<Range> runs;
  for (int64_t run = 0; run < count; ++run) {
    const int64_t first = episodes_[episodes * run / count].begin;
    runs.push_back({first, episodes_[episodes * (run + 1) / count - 1].end() - first});
  }
  return runs;
}

std::vector<Sample> Rollout::copy(Range samples) const {
  std::vector<Sample> copies;
  for (int64_t index = samples.begin; index < samples.end(); ++index) {
    copies.push_back(*samples_[index]);
  }
  return copies;
}

std::vector<Example> Rollout::examples(Range samples) const {
  std::vector<Example> result;
  for (int64_t index = samples.begin; index < samples.end(); ++index) {
    const Sample& sample = *samples_[index];
    const bool shares = index == 0 || !may_route_apart(*samples_[index - 1], sample);
    Example example = {.tokens = sample.prompt,
                       .loss_mask = std::vector<uint8_t>(sample.prompt.size(), 0),
                       .shared_tokens = shares ? std::ssize(sample.prompt) : 0,
                       .routes = sample.reply.routes};
    std::ranges::copy(sample.reply.tokens, std::back_inserter(example.tokens));
    std::ranges::copy(sample.loss_mask, std::back_inserter(example.loss_mask));
    result.push_back(std::move(example));
  }
  return result;
}

Sequences Rollout::sequences(Range samples) const {
  std::vector<int64_t> lengths;
  for (int64_t index = samples.begin; index < samples.end(); ++index) {
    lengths.push_back(target_count(*samples_[index]));
  }
  return Sequences(std::move(lengths));
}

Tensor Rollout::weights(Range samples, LossMean mean) const {
  std::vector<double> weights;
  double divisor = 0;
  for (const Range& episode : episodes_) {
    if (episode.meet(samples).size == 0) {
      continue;
    }
    int64_t targets = 0;
    for (int64_t index = episode.begin; index < episode.end(); ++index) {
      targets += target_count(*samples_[index]);
    }
    const auto length = static_cast<double>(std::max<int64_t>(targets, 1));
    weights.insert(weights.end(), targets, mean == LossMean::kToken ? 1 : 1 / length);
    divisor += mean == LossMean::kToken ? length : 1;
  }
  return at::tensor(at::ArrayRef(weights)) / divisor;
}

Tensor Rollout::at_targets(
    const std::function<const std::vector<float>&(const Sample&)>& values) const {
  std::vector<double> picked;
  for (const Sample* sample : samples_) {
    const std::vector<float>& all = values(*sample);
    for (size_t token = 0; token < sample->loss_mask.size(); ++token) {
      if (sample->loss_mask[token] == 0) {
        continue;
      }
      if (token >= all.size()) {
        return {};
      }
      picked.push_back(all[token]);
    }
  }
  return at::tensor(at::ArrayRef(picked));
}

}  // namespace inphase
