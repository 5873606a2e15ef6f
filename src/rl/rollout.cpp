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

std::vector<Example> examples_of(std::span<const Sample> samples,
                                 const Grammars* grammars = nullptr) {
  std::vector<Example> examples;
  const Sample* previous = nullptr;  // that takes rows
  for (const Sample& sample : samples) {
    const bool has_targets = target_count(sample) > 0;
    const bool shares = has_targets && (previous == nullptr || !may_route_apart(*previous, sample));
    Example example = {.tokens = sample.prompt,
                       .loss_mask = std::vector<uint8_t>(sample.prompt.size(), 0),
                       .shared_tokens = shares ? std::ssize(sample.prompt) : 0,
                       .routes = sample.reply.routes,
                       .images = sample.images,
                       .constraints = sample.constraints,
                       .grammars = grammars};
    for (Constraint& constraint : example.constraints) {
      constraint.first_token += std::ssize(sample.prompt);
    }
    std::ranges::copy(sample.reply.tokens, std::back_inserter(example.tokens));
    std::ranges::copy(sample.loss_mask, std::back_inserter(example.loss_mask));
    examples.push_back(std::move(example));
    previous = has_targets ? &sample : previous;
  }
  return examples;
}

void mask_tokens_before(int64_t version, Sample& sample) {
  for (size_t token = 0; token < sample.versions.size(); ++token) {
    if (sample.versions[token] < version) {
      sample.loss_mask[token] = 0;
    }
  }
}

/// Settles a group's masks and rewards. `first` is its first sample's place in the step.
void apply_review(Group& group, int64_t first, const Review& review, bool mask_older_tokens) {
  std::map<int64_t, double> episode_rewards;
  for (const Sample& sample : group.samples) {
    episode_rewards[sample.member] += sample.grade.reward;
  }
  const int64_t oldest_trained = mask_older_tokens ? group.newest_version() : 0;
  int64_t place = first;
  for (Sample& sample : group.samples) {
    sample.loss_mask.resize(sample.reply.tokens.size(), 1);
    mask_tokens_before(oldest_trained, sample);
    Grade& grade = sample.grade;
    const bool has_failed = std::isnan(episode_rewards[sample.member]);
    grade.removed = grade.removed || (!review.removed.empty() && review.removed.at(place));
    if (!review.rewards.empty() && !has_failed) {
      grade.reward = review.rewards.at(place);
    }
    if (grade.removed || has_failed) {
      std::ranges::fill(sample.loss_mask, 0);
    }
    ++place;
  }
}

void draw_outlines(const Trainer& trainer, const std::vector<Sample>& samples, Outline* outlines) {
  const std::vector<int64_t> rows = trainer.added_rows(examples_of(samples));
  for (size_t index = 0; index < samples.size(); ++index) {
    const Sample& sample = samples[index];
    outlines[index] = {.reward = sample.grade.reward,
                       .targets = static_cast<int32_t>(target_count(sample)),
                       .rows = static_cast<uint32_t>(rows[index]),
                       .starts_episode = index == 0 || sample.member != samples[index - 1].member};
  }
}

}  // namespace

Rollout::Rollout(const Trainer& trainer, std::vector<Group> groups, const Review& review,
                 Options options)
    : mesh_(trainer.mesh()), grammars_(options.grammars) {
  std::vector<int64_t> counts(groups.size());
  std::ranges::transform(groups, counts.begin(),
                         [](const Group& group) { return std::ssize(group.samples); });
  mesh_.replicas.fill_in(counts);
  outlines_.resize(c10::sum_integers(counts));

  Held<Group> shown;
  Held<Sample> held;
  mesh_.together([&] {
    for (int64_t index = 0, first = 0; index < std::ssize(groups); first += counts[index++]) {
      Group& group = groups[index];
      apply_review(group, first, review, options.mask_older_tokens);
      draw_outlines(trainer, group.samples, outlines_.data() + first);
      if (index < options.shown_groups && holds(mesh_, group) && leads_replica(mesh_)) {
        shown[index] = group;
      }
      for (int64_t sample = 0; sample < std::ssize(group.samples); ++sample) {
        held[first + sample] = std::move(group.samples[sample]);
      }
    }
  });
  mesh_.replicas.fill_in(outlines_);
  if (options.shown_groups > 0) {
    shown_ = gather_on_first_rank(mesh_, std::move(shown));
  }
  index(counts);
  split(options.minibatches);
  take_own(std::move(held));
}

void Rollout::index(const std::vector<int64_t>& sample_counts) {
  int64_t place = 0;
  for (const int64_t count : sample_counts) {
    members_.push_back({std::ssize(episodes_), 0});
    for (const int64_t end = place + count; place < end; ++place) {
      if (outlines_[place].starts_episode) {
        episodes_.push_back({place, 0});
        ++members_.back().size;
      }
      ++episodes_.back().size;
    }
  }
}

void Rollout::split(int64_t count) {
  const int64_t episodes = std::ssize(episodes_);
  count = std::min(count, episodes);
  for (int64_t run = 0, own = 0; run < count; ++run) {
    const int64_t first = episodes_[episodes * run / count].begin;
    const Range samples = {first, episodes_[episodes * (run + 1) / count - 1].end() - first};
    std::vector<int64_t> rows;
    std::vector<int64_t> targets;
    for (const Outline& outline : std::span(outlines_).subspan(samples.begin, samples.size)) {
      rows.push_back(outline.rows);
      targets.push_back(outline.targets);
    }
    const Deal deal(mesh_, rows, targets);
    minibatches_.push_back({samples, deal, {own, deal.own().size}});
    own += deal.own().size;
  }
}

void Rollout::take_own(Held<Sample> held) {
  const auto owners = [&](int64_t place) {
    const Minibatch& minibatch = *std::ranges::upper_bound(
        minibatches_, place, {}, [](const Minibatch& each) { return each.samples.end(); });
    return minibatch.deal.owners(place - minibatch.samples.begin);
  };
  for (auto& [place, sample] : deliver(mesh_.replicas, std::move(held), owners)) {
    own_places_.push_back(place);
    own_.push_back(std::move(sample));
  }
}

std::vector<double> Rollout::episode_rewards() const {
  std::vector<double> rewards;
  for (const Range& episode : episodes_) {
    double sum = 0;
    for (int64_t index = episode.begin; index < episode.end(); ++index) {
      sum += outlines_[index].reward;
    }
    rewards.push_back(sum / static_cast<double>(episode.size));
  }
  return rewards;
}

std::vector<Example> Rollout::examples(Range own) const {
  return examples_of(std::span(own_).subspan(own.begin, own.size), grammars_);
}

Sequences Rollout::sequences(Range own) const {
  std::vector<int64_t> lengths;
  for (int64_t index = own.begin; index < own.end(); ++index) {
    lengths.push_back(outlines_[own_places_[index]].targets);
  }
  return Sequences(std::move(lengths), mesh_.dp);
}

Tensor Rollout::weights(const Minibatch& minibatch, LossMean mean,
                        std::optional<Range> among) const {
  const Range own = {minibatch.samples.begin + minibatch.deal.own().begin, minibatch.own.size};
  std::vector<double> weights;
  double divisor = 0;
  for (const Range& episode : episodes_) {
    if (episode.meet(among.value_or(minibatch.samples)).size == 0) {
      continue;
    }
    int64_t targets = 0;
    int64_t own_targets = 0;
    for (int64_t index = episode.begin; index < episode.end(); ++index) {
      targets += outlines_[index].targets;
      own_targets += outlines_[index].targets * own.meet({index, 1}).size;
    }
    const auto length = static_cast<double>(std::max<int64_t>(targets, 1));
    weights.insert(weights.end(), own_targets, mean == LossMean::kToken ? 1 : 1 / length);
    divisor += mean == LossMean::kToken ? length : 1;
  }
  return at::tensor(at::ArrayRef(weights)) / divisor;
}

Tensor Rollout::at_targets(
    const std::function<const std::vector<float>&(const Sample&)>& values) const {
  std::vector<double> picked;
  bool lacks_some = false;
  for (const Sample& sample : own_) {
    const std::vector<float>& all = values(sample);
    for (size_t token = 0; token < sample.loss_mask.size(); ++token) {
      if (sample.loss_mask[token] == 0) {
        continue;
      }
      if (token < all.size()) {
        picked.push_back(all[token]);
      } else {
        lacks_some = true;
      }
    }
  }
  return mesh_.dp.any(lacks_some) ? Tensor() : at::tensor(at::ArrayRef(picked));
}

Tensor Rollout::own_part(const std::vector<double>& of_step) const {
  std::vector<double> own(own_places_.size());
  std::ranges::transform(own_places_, own.begin(),
                         [&](int64_t place) { return of_step.at(place); });
  return at::tensor(at::ArrayRef(own));
}

std::vector<double> Rollout::from_all_ranks(const Tensor& of_own, int64_t count) const {
  std::vector<double> all(count);
  const auto own = of_own.accessor<double, 1>();
  for (int64_t index = 0; index < own.size(0) && own_places_[index] < count; ++index) {
    all[own_places_[index]] = own[index];
  }
  mesh_.dp.fill_in(all);
  return all;
}

}  // namespace inphase
