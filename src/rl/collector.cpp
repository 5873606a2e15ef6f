#include "rl/collector.h"

#include <numeric>

#include "rl/stopwatch.h"

namespace inphase {
namespace {

// A filter that passes nothing would otherwise sample for ever.
constexpr int64_t kMostDropsForEachGroup = 100;

std::vector<Group*> first_of(std::deque<Group>& groups, int64_t count) {
  std::vector<Group*> pointers(count);
  std::transform(groups.begin(), groups.begin() + count, pointers.begin(),
                 [](Group& group) { return &group; });
  return pointers;
}

Prompt as_prompt(const Group& group, std::shared_ptr<const EarlierReplies> earlier) {
  Prompt prompt = {.tokens = group.prompt,
                   .max_new_tokens = group.max_new_tokens,
                   .images = group.images,
                   .grammar = group.grammar,
                   .earlier = std::move(earlier)};
  for (const Sample& sample : group.samples) {
    prompt.begun.push_back(sample.reply);
  }
  return prompt;
}

/// Stores the replies in the group, and tags new tokens with `version`. Returns their number.
int64_t extend(Group& group, std::span<Reply> replies, int64_t version) {
  int64_t added = 0;
  group.samples.resize(replies.size(), {.prompt = group.prompt, .images = group.images});
  for (int64_t member = 0; member < std::ssize(replies); ++member) {
    Sample& sample = group.samples[member];
    sample.member = member;
    sample.reply = std::move(replies[member]);
    added += std::ssize(sample.reply.tokens) - std::ssize(sample.versions);
    sample.versions.resize(sample.reply.tokens.size(), static_cast<int32_t>(version));
    if (!group.grammar.empty()) {
      sample.constraints = {{0, std::ssize(sample.reply.tokens), group.grammar}};
    }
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
  const Tensor tokens = at::tensor({sampled_tokens_});
  mesh().replicas.sum_on_host(tokens);
  if (tokens.item<int64_t>() > 0 && metrics_["perf/rollout_time"] > 0) {
    metrics_["perf/tokens_per_gpu_per_sec"] = tokens.item<double>() /
                                              metrics_["perf/rollout_time"] /
                                              static_cast<double>(mesh().world.size());
  }
  std::ranges::sort(kept, {}, &Group::id);
  return kept;
}

/// Rejects a group that is too stale, or that was saved under incompatible options. Only its holder
/// can tell, and the others accept it.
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

std::vector<uint8_t> Collector::find_unusable(const std::vector<Group*>& groups) const {
  std::vector<uint8_t> unusable(groups.size());
  std::ranges::transform(groups, unusable.begin(),
                         [&](const Group* group) { return is_usable(*group) ? 0 : 1; });
  mesh().replicas.fill_in(unusable);
  return unusable;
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
    const std::vector<uint8_t> unusable = find_unusable(first_of(groups, std::ssize(groups)));
    for (size_t index = 0; index < groups.size(); ++index) {
      Group& group = groups[index];
      require(group.row >= 0 && group.row < options_.row_count,
              "the checkpoint's buffer names row ", group.row, ", which the data lacks");
      if (unusable[index] == 0) {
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
    const std::vector<Group> whole = gather_groups(mesh(), {waiting.begin(), waiting.end()});
    choice = ask_first_rank(mesh(), [&] {
               return Json(hooks_.choose_buffered(whole, count));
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
  for (int64_t i = 0; i < count; ++i) {
    wave.push_back({.id = first_id + i, .row = indices[i], .holder = Group::kNoHolder});
  }
}

/// Brings the groups to these replicas, each of which reads the rows of its new ones.
void Collector::place(std::vector<Group>& wave, const std::vector<int64_t>& holders) {
  move_groups(mesh(), wave, holders);
  std::vector<Group*> unread;
  std::vector<int64_t> indices;
  for (size_t index = 0; index < wave.size(); ++index) {
    Group& group = wave[index];
    if (std::exchange(group.holder, holders[index]) == Group::kNoHolder && holds(mesh(), group)) {
      unread.push_back(&group);
      indices.push_back(group.row);
    }
  }
  mesh().together([&] {
    std::vector<Row> rows = indices.empty() ? std::vector<Row>() : hooks_.rows(indices);
    require(rows.size() == indices.size(), "got ", rows.size(), " rows for ", indices.size(),
            " indices");
    for (size_t index = 0; index < rows.size(); ++index) {
      unread[index]->prompt = std::move(rows[index].tokens);
      unread[index]->images = std::move(rows[index].images);
      unread[index]->grammar = std::move(rows[index].grammar);
      unread[index]->max_new_tokens =
          options_.sampling.reply_limit({.max_new_tokens = rows[index].max_new_tokens});
    }
  });
}

void Collector::sample(std::vector<Group> wave, int64_t needed, SamplingOptions sampling) {
  std::vector<int64_t> holders;
  for (int64_t replica = 0; replica < mesh().replicas.size(); ++replica) {
    holders.insert(holders.end(), share_of_replica(mesh(), replica, std::ssize(wave)).size,
                   replica);
  }
  place(wave, holders);
  const Range own = share_of_replica(mesh(), mesh().replicas.rank(), std::ssize(wave));
  sampling.first_prompt = own.begin;
  std::vector<Prompt> prompts(own.size);
  std::ranges::transform(std::span(wave).subspan(own.begin, own.size), memory_.recall(wave),
                         prompts.begin(), as_prompt);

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
  file_sampled(std::move(wave), own,
               sample_share(trainer_.policy(), prompts, sampling, watcher, meanwhile));
}

/// Stores this replica's replies, and puts the wave into the buffer. The replicas' orders of
/// completion are interleaved round-robin.
void Collector::file_sampled(std::vector<Group> wave, Range own, Sampled sampled) {
  struct Outcome {
    int32_t turn;  // in which it ended on its replica, from 1; or 0
    int32_t longest_reply;
  };
  std::vector<Outcome> outcomes(wave.size());
  const int64_t group_size = options_.sampling.group_size;
  for (int64_t index = own.begin; index < own.end(); ++index) {
    const auto replies =
        std::span(sampled.replies).subspan((index - own.begin) * group_size, group_size);
    for (const Reply& reply : replies) {
      int32_t& longest = outcomes[index].longest_reply;
      longest = std::max(longest, static_cast<int32_t>(reply.tokens.size()));
    }
    sampled_tokens_ += extend(wave[index], replies, state_.step);
  }
  for (int32_t turn = 0; const int64_t index : sampled.ended) {
    outcomes[index].turn = ++turn;
  }
  mesh().replicas.fill_in(outcomes);

  std::vector<size_t> order(wave.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return outcomes[index].turn; });
  for (const size_t index : order) {
    const bool has_ended = outcomes[index].turn > 0;
    if (has_ended) {
      rewards_.note_submitted(wave[index].id);
      memory_.remember(wave[index], outcomes[index].longest_reply);
    }
    (has_ended ? buffer_.ended : buffer_.unfinished).push_back(std::move(wave[index]));
  }
}

void Collector::play(std::vector<Group> wave, const SamplingOptions& sampling) {
  for (Group& group : wave) {
    group.samples.clear();  // an episode cannot carry on what plain sampling began
  }
  place(wave, std::vector<int64_t>(wave.size(), 0));  // all episodes run on the first rank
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
  std::deque<Group>& playing = buffer_.playing;
  while (std::ssize(buffer_.ended) < ended_groups && !playing.empty()) {
    // A round has a group for each replica, whose rewards then overlap with the next round.
    const auto end = playing.begin() + std::min({ended_groups - std::ssize(buffer_.ended),
                                                 std::ssize(playing), mesh().replicas.size()});
    std::vector<Group> round(playing.begin(), end);
    playing.erase(playing.begin(), end);
    finish_episodes(std::move(round));
    metrics_["perf/rollout_time"] += watch.lap();
  }
}

/// Waits for the groups' episodes on the first rank, and sends each group to a holder.
void Collector::finish_episodes(std::vector<Group> groups) {
  Held<Group> played;
  mesh().together([&] {
    for (int64_t index = 0; mesh().world.is_first() && index < std::ssize(groups); ++index) {
      Group& group = played[index] = groups[index];
      group.samples = hooks_.finish_episodes(group.id);
      for (Sample& sample : group.samples) {
        sample.versions.resize(sample.reply.tokens.size(), static_cast<int32_t>(state_.step));
        sample.validate();
      }
    }
  });
  const RankGroup& replicas = mesh().replicas;
  const auto holder = [&](int64_t index) { return Range{groups[index].id % replicas.size(), 1}; };
  if (leads_replica(mesh())) {
    played = deliver(replicas, std::move(played), holder);
  }
  played = from_leader(mesh(), played).get<Held<Group>>();

  std::vector<Group*> all;
  for (int64_t index = 0; index < std::ssize(groups); ++index) {
    Group& group = groups[index];
    group = played.contains(index) ? std::move(played[index]) : Group{group.id, group.row};
    group.holder = holder(index).begin;
    for (const Sample& sample : group.samples) {
      sampled_tokens_ += std::ssize(sample.reply.tokens);
    }
    all.push_back(&group);
  }
  const std::vector<uint8_t> unusable = find_unusable(all);
  std::vector<Group*> ended;
  for (size_t index = 0; index < groups.size(); ++index) {
    if (unusable[index] == 0) {
      ended.push_back(&buffer_.ended.emplace_back(std::move(groups[index])));
    } else {
      restart(std::move(groups[index]));
    }
  }
  rewards_.ensure_submitted(ended);
}

void Collector::judge(int64_t count, std::vector<Group>& kept) {
  Stopwatch watch(trainer_.model().device());
  const RewardQueue::Judgement judgement = rewards_.await(first_of(buffer_.ended, count));
  for (const auto& [name, value] : judgement.counts) {
    metrics_[name] += value;
  }
  std::string last_reason;
  for (; count > 0; --count, buffer_.ended.pop_front()) {
    Group& group = buffer_.ended.front();
    if (const auto dropped = judgement.drop_reasons.find(group.id);
        dropped != judgement.drop_reasons.end()) {
      last_reason = dropped->second;
      ++metrics_["rollout/dynamic_filter/drop_" + last_reason];
      ++dropped_;
    } else {
      kept.push_back(std::move(group));
    }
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
