#include "rl/collector.h"

#include "rl/stopwatch.h"

namespace inphase {
namespace {

// A filter that passes nothing would otherwise sample for ever.
constexpr int64_t kMostDropsForEachGroup = 100;

std::vector<const Group*> first_of(const std::deque<Group>& groups, int64_t count) {
  std::vector<const Group*> pointers(count);
  std::transform(groups.begin(), groups.begin() + count, pointers.begin(),
                 [](const Group& group) { return &group; });
  return pointers;
}

Prompt as_prompt(const Group& group, const ReplyMemory& memory) {
  Prompt prompt = {.tokens = group.prompt,
                   .max_new_tokens = group.max_new_tokens,
                   .earlier = memory.recall(group.row)};
  for (const Sample& sample : group.samples) {
    prompt.begun.push_back(sample.reply);
  }
  return prompt;
}

/// Stores the replies in the group, and tags new tokens with `version`. Returns their number.
int64_t extend(Group& group, std::span<Reply> replies, int64_t version) {
  int64_t added = 0;
  group.samples.resize(replies.size(), {.prompt = group.prompt});
  for (int64_t member = 0; member < std::ssize(replies); ++member) {
    Sample& sample = group.samples[member];
    sample.member = member;
    sample.reply = std::move(replies[member]);
    added += std::ssize(sample.reply.tokens) - std::ssize(sample.versions);
    sample.versions.resize(sample.reply.tokens.size(), static_cast<int32_t>(version));
  }
  return added;
}

}  // namespace

Collector::Collector(Trainer& trainer, const RunOptions& options, const RolloutHooks& hooks,
                     RewardQueue& rewards, DataOrder& order, RunState& state, Buffer& buffer,
                     ReplyMemory& memory)
    : trainer_(trainer),
      options_(options),
      hooks_(hooks),
      rewards_(rewards),
      order_(order),
      state_(state),
      buffer_(buffer),
      memory_(memory),
      metrics_{{"perf/rollout_time", 0}, {"perf/reward_time", 0}} {}

std::vector<Group> Collector::collect() {
  restart_unusable_groups();
  const int64_t wanted = options_.batch_size_at(state_.step);
  await_episodes(wanted);  // before newer weights go out to the engines
  const int64_t last_step =
      std::min(state_.step + options_.collect.steps_ahead, options_.steps - 1);
  int64_t in_stock = 0;
  for (int64_t step = state_.step; step <= last_step; ++step) {
    in_stock += options_.batch_size_at(step);
    sample_until(in_stock);
  }
  std::vector<Group> kept;
  while (std::ssize(kept) < wanted) {
    const int64_t missing = wanted - std::ssize(kept);
    // The filter may still drop finished groups, but scoring them is cheaper than another wave.
    sample_until(buffer_.under_way() == 0 ? missing : 0);
    await_episodes(missing);
    judge(std::min(missing, std::ssize(buffer_.ended)), kept);
  }
  settle_leftovers();
  if (sampled_tokens_ > 0 && metrics_["perf/rollout_time"] > 0) {
    metrics_["perf/tokens_per_gpu_per_sec"] = static_cast<double>(sampled_tokens_) /
                                              metrics_["perf/rollout_time"] /
                                              static_cast<double>(mesh().world.size());
  }
  std::ranges::sort(kept, {}, &Group::id);
  return kept;
}

/// Rejects a group that is too stale, or that was saved under incompatible options.
bool Collector::is_usable(const Group& group) const {
  const int64_t staleness = state_.step - group.oldest_version(state_.step);
  const SamplingOptions& sampling = options_.sampling;
  const int64_t width =
      sampling.keep_routes ? trainer_.model().config().layers * trainer_.model().routing().per_token
                           : 0;
  const auto has_right_routes = [&](const Sample& sample) {
    const int64_t inputs = std::ssize(sample.prompt) + std::ssize(sample.reply.tokens) - 1;
    return sample.reply.tokens.empty() || std::ssize(sample.reply.routes) == inputs * width;
  };
  return group.samples.empty() ||
         (staleness <= options_.collect.max_staleness.value_or(staleness) &&
          group.samples.back().member + 1 == sampling.group_size &&
          std::ranges::all_of(group.samples, has_right_routes));
}

void Collector::restart(Group group) {
  rewards_.forget(group.id);
  group.samples.clear();
  buffer_.unfinished.push_back(std::move(group));
  ++metrics_["rollout/restarted_groups"];
}

void Collector::restart_unusable_groups() {
  if (options_.collect.max_staleness) {
    metrics_["rollout/restarted_groups"] = 0;
  }
  Buffer before = std::exchange(buffer_, {.playing = buffer_.playing});
  const auto sort_out = [&](std::deque<Group>& groups, std::deque<Group>& place) {
    for (Group& group : groups) {
      require(group.row >= 0 && group.row < options_.row_count,
              "the checkpoint's buffer names row ", group.row, ", which the data lacks");
      if (is_usable(group)) {
        place.push_back(std::move(group));
      } else {
        restart(std::move(group));
      }
    }
  };
  sort_out(before.ended, buffer_.ended);
  sort_out(before.unfinished, buffer_.unfinished);
}

void Collector::sample_until(int64_t groups_under_way) {
  while (buffer_.under_way() < groups_under_way) {
    Stopwatch watch(trainer_.model().device());
    const int64_t needed = groups_under_way - buffer_.under_way();
    const CollectOptions& collect = options_.collect;
    const int64_t unit = collect.over_sampling > 0 ? collect.over_sampling : options_.batch_size;
    const int64_t count = collect.is_dynamic() ? round_up(needed, unit) : needed;
    std::vector<Group> wave = take_buffered(count);
    add_rows(wave, count - std::ssize(wave));

    SamplingOptions sampling = options_.sampling;
    const RandomKey random =
        RandomKey(options_.get<uint64_t>("seed")).with("rollout").with(state_.step);
    sampling.seed = (waves_ == 0 ? random : random.with(waves_)).bits();
    // If completion order decides which groups are trained on, they must start in data order.
    sampling.longest_first = !collect.is_dynamic() && collect.steps_ahead == 0;
    if (waves_++ == 0 && hooks_.publish_weights) {
      publish_weights();
    }
    if (hooks_.start_episodes) {
      play(std::move(wave), sampling);
    } else {
      sample(std::move(wave), needed, sampling);
    }
    metrics_["perf/rollout_time"] += watch.lap();
    if (hooks_.converse) {
      await_episodes(buffer_.under_way());
    }
  }
}

std::vector<Group> Collector::take_buffered(int64_t count) {
  std::deque<Group>& waiting = buffer_.unfinished;
  RolloutHooks::Choice choice;
  if (hooks_.choose_buffered && !waiting.empty()) {
    choice = ask_first_rank(mesh(), [&] {
               return Json(hooks_.choose_buffered({waiting.begin(), waiting.end()}, count));
             }).get<RolloutHooks::Choice>();
  } else {
    for (const Group& group : waiting) {
      (std::ssize(choice.first) < count ? choice.first : choice.second).push_back(group.id);
    }
  }
  std::map<int64_t, Group> by_id;
  for (Group& group : std::exchange(waiting, {})) {
    by_id[group.id] = std::move(group);
  }
  std::vector<Group> wave;
  wave.reserve(count);
  for (const int64_t id : choice.first) {
    wave.push_back(std::move(by_id.at(id)));
  }
  for (const int64_t id : choice.second) {
    waiting.push_back(std::move(by_id.at(id)));
  }
  return wave;
}

void Collector::add_rows(std::vector<Group>& wave, int64_t count) {
  if (count <= 0) {
    return;
  }
  const int64_t first_id = order_.position(state_);
  const std::vector<int64_t> indices = order_.take(count, state_);
  std::vector<Row> rows = hooks_.rows(indices);
  require(std::ssize(rows) == count, "got ", rows.size(), " rows for ", count, " indices");
  for (int64_t i = 0; i < count; ++i) {
    const int64_t limit = options_.sampling.reply_limit({.max_new_tokens = rows[i].max_new_tokens});
    wave.push_back({first_id + i, indices[i], std::move(rows[i].tokens), limit});
  }
}

void Collector::sample(std::vector<Group> wave, int64_t needed, const SamplingOptions& sampling) {
  std::vector<Prompt> prompts(wave.size());
  std::ranges::transform(wave, prompts.begin(),
                         [&](const Group& group) { return as_prompt(group, memory_); });

  std::vector<int64_t> own_ended;
  Watcher watcher = {hooks_.should_stop};
  watcher.on_group = [&](int64_t prompt, std::vector<Reply> replies) {
    Group group = wave[prompt];
    extend(group, replies, state_.step);
    rewards_.submit(group);
    own_ended.push_back(group.id);
  };
  // Each replica stops by itself, once it has its part of what is needed.
  const int64_t own_need = share_of_replica(mesh(), mesh().replicas.rank(), needed).size;
  const bool stops_early = needed < std::ssize(wave);
  // Rewards do not overlap sampling on a CPU, where no core is free. Nor do they in an exact run
  // that stops early, where thread timing would decide the stopping point.
  const bool must_repeat = stops_early && trainer_.model().numerics() == ops::Numerics::kExact;
  std::function<void()> meanwhile;
  if (trainer_.model().device().is_cuda() && !must_repeat) {
    meanwhile = [&] { rewards_.poll(); };
  }
  watcher.has_enough = [&] {
    if (!stops_early || std::ssize(own_ended) < own_need) {
      return false;
    }
    if (!options_.collect.filters) {
      return true;
    }
    if (!meanwhile) {
      rewards_.wait_for(own_ended);
    }
    const auto is_kept = [&](int64_t id) { return rewards_.is_known_to_be_kept(id); };
    return std::ranges::count_if(own_ended, is_kept) >= own_need;
  };
  Sampled sampled = trainer_.sample(prompts, sampling, watcher, meanwhile);

  std::vector<bool> has_ended(wave.size());
  for (size_t index = 0; index < wave.size(); ++index) {
    const auto replies =
        std::span(sampled.replies).subspan(index * sampling.group_size, sampling.group_size);
    sampled_tokens_ += extend(wave[index], replies, state_.step);
  }
  for (const int64_t index : sampled.ended) {
    has_ended[index] = true;
    rewards_.note_submitted(wave[index].id);
    memory_.remember(wave[index], /*keeps_tokens=*/sampling.speculation.is_on());
    buffer_.ended.push_back(std::move(wave[index]));
  }
  for (size_t index = 0; index < wave.size(); ++index) {
    if (!has_ended[index]) {
      buffer_.unfinished.push_back(std::move(wave[index]));
    }
  }
}

void Collector::play(std::vector<Group> wave, const SamplingOptions& sampling) {
  for (Group& group : wave) {
    group.samples.clear();  // an episode cannot carry on what plain sampling began
  }
  ask_first_rank(mesh(), [&] {
    hooks_.start_episodes(wave);
    return Json();
  });
  if (hooks_.converse) {
    metrics_["perf/prefix_cache_hit_rate"] =
        trainer_.sample_turns(sampling, hooks_.converse, hooks_.should_stop);
  }
  std::ranges::move(wave, std::back_inserter(buffer_.playing));
}

void Collector::publish_weights() {
  Stopwatch watch(trainer_.model().device());
  const auto weights = trainer_.snapshot();
  ask_first_rank(mesh(), [&] {
    hooks_.publish_weights(state_.step, weights);
    return Json();
  });
  metrics_["perf/update_weights_time"] = watch.lap();
}

void Collector::await_episodes(int64_t ended_groups) {
  Stopwatch watch(trainer_.model().device());
  for (; std::ssize(buffer_.ended) < ended_groups && !buffer_.playing.empty();
       buffer_.playing.pop_front()) {
    auto group = ask_first_rank(mesh(), [&] {
                   Group played = buffer_.playing.front();
                   played.samples = hooks_.finish_episodes(played.id);
                   return Json(played);
                 }).get<Group>();
    for (Sample& sample : group.samples) {
      sample.versions.resize(sample.reply.tokens.size(), static_cast<int32_t>(state_.step));
      sampled_tokens_ += std::ssize(sample.reply.tokens);
    }
    if (is_usable(group)) {
      rewards_.ensure_submitted({&buffer_.ended.emplace_back(std::move(group))});
    } else {
      restart(std::move(group));
    }
    metrics_["perf/rollout_time"] += watch.lap();
  }
}

void Collector::judge(int64_t count, std::vector<Group>& kept) {
  Stopwatch watch(trainer_.model().device());
  std::string last_reason;
  for (Verdict& verdict : rewards_.await(first_of(buffer_.ended, count))) {
    Group group = std::move(buffer_.ended.front());
    buffer_.ended.pop_front();
    for (const auto& [name, value] : verdict.counts) {
      metrics_[name] += value;
    }
    if (!verdict.drop_reason.empty()) {
      last_reason = verdict.drop_reason;
      ++metrics_["rollout/dynamic_filter/drop_" + last_reason];
      ++dropped_;
      continue;
    }
    for (size_t index = 0; index < group.samples.size(); ++index) {
      group.samples[index].grade = std::move(verdict.grades[index]);
    }
    kept.push_back(std::move(group));
  }
  metrics_["perf/reward_time"] += watch.lap();
  if (dropped_ > kMostDropsForEachGroup * options_.batch_size) {
    mesh().together([&] {
      refuse("--dynamic-filter has dropped ", dropped_, " groups in one step and kept ",
             kept.size(), ", the last for the reason '", last_reason,
             "'; check the reward, or use rows that the model sometimes gets right");
    });
  }
}

void Collector::settle_leftovers() {
  const CollectOptions& collect = options_.collect;
  if (collect.is_dynamic() && !collect.partial) {
    const int64_t before = buffer_.size();
    buffer_.unfinished.clear();
    for (; collect.steps_ahead == 0 && !buffer_.ended.empty(); buffer_.ended.pop_back()) {
      rewards_.forget(buffer_.ended.back().id);
    }
    for (; collect.steps_ahead == 0 && !buffer_.playing.empty(); buffer_.playing.pop_back()) {
      ask_first_rank(mesh(), [&] {
        hooks_.drop_episodes(buffer_.playing.back().id);
        return Json();
      });
    }
    metrics_["rollout/discarded_groups"] = static_cast<double>(before - buffer_.size());
  }
  if (collect.partial || collect.steps_ahead > 0) {
    metrics_["rollout/buffered_groups"] = static_cast<double>(buffer_.size());
  }
}

}  // namespace inphase
