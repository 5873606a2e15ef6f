#include "rl/replicas.h"

#include "rl/collect.h"
#include "sample/cached_pass.h"

namespace inphase {
namespace {

/// Defers a leader's exception until sampling has stopped on all ranks of its replica.
class HeldFailure {
 public:
  bool has_struck() const { return failure_ != nullptr; }

  void attempt(const std::function<void()>& task) {
    try {
      if (!has_struck()) {
        task();
      }
    } catch (const std::exception&) {
      hold_current();
    }
  }

  void hold_current() { failure_ = failure_ ? failure_ : std::current_exception(); }

  void rethrow() const {
    if (has_struck()) {
      std::rethrow_exception(failure_);
    }
  }

 private:
  std::exception_ptr failure_;
};

}  // namespace

Sampled sample_share(Policy& policy, const std::vector<Prompt>& prompts,
                     const SamplingOptions& options, const Watcher& watcher,
                     const std::function<void()>& meanwhile) {
  const Mesh& mesh = policy.sampling_mesh();
  Sampled sampled;
  HeldFailure failure;
  const auto lead = [&](const std::function<void()>& task) {
    if (leads_replica(mesh)) {
      failure.attempt(task);
    }
  };
  Watcher own = {
      [&] { return failure.has_struck() || (watcher.should_stop && watcher.should_stop()); }};
  own.on_group = [&](int64_t prompt, std::vector<Reply> replies) {
    sampled.ended.push_back(options.first_prompt + prompt);
    if (watcher.on_group) {
      lead([&] { watcher.on_group(sampled.ended.back(), std::move(replies)); });
    }
  };
  own.has_enough = [&] {
    bool enough = false;
    lead([&] { enough = watcher.has_enough && watcher.has_enough(); });
    return enough;
  };

  {
    const SamplingWeights weights(policy);
    try {
      sampled.replies = meanwhile ? generate_overlapped(policy.sampler, prompts, options, own,
                                                        [&] { lead(meanwhile); })
                                  : policy.sampler.generate(prompts, options, own);
    } catch (const Interrupted&) {
      failure.hold_current();
    } catch (const InputError&) {
      failure.hold_current();
    }
    serve_other_samplers(policy.sampler.model(), options.graphs);
  }
  mesh.together([&] { failure.rethrow(); });
  return sampled;
}

void move_groups(const Mesh& mesh, std::vector<Group>& groups,
                 const std::vector<int64_t>& holders) {
  Held<Group> leaving;
  bool moves_any = false;
  for (int64_t place = 0; place < std::ssize(groups); ++place) {
    Group& group = groups[place];
    if (group.holder == Group::kNoHolder || group.holder == holders[place]) {
      continue;
    }
    moves_any = true;
    if (holds(mesh, group)) {
      leaving[place] = std::exchange(group, {group.id, group.row});
    }
    group.holder = holders[place];
  }
  if (!moves_any) {
    return;
  }
  const auto receiver = [&](int64_t place) { return Range{holders[place], 1}; };
  for (auto& [place, group] : deliver(mesh.replicas, std::move(leaving), receiver)) {
    group.holder = holders[place];
    groups[place] = std::move(group);
  }
}

void hand_to_trainer(const Mesh& mesh, std::vector<Group>& groups) {
  for (Group& group : groups) {
    group.holder *= mesh.layout.replicas_per_sampler();
    if (!holds(mesh, group)) {
      group = {.id = group.id, .row = group.row, .holder = group.holder};
    }
  }
}

std::vector<Group> gather_groups(const Mesh& mesh, const std::vector<Group>& groups) {
  Held<Group> own;
  for (int64_t place = 0; place < std::ssize(groups); ++place) {
    if (holds(mesh, groups[place]) && leads_replica(mesh)) {
      own[place] = groups[place];
    }
  }
  return gather_on_first_rank(mesh, std::move(own));
}

Range share_of_replica(const Mesh& mesh, int64_t replica, int64_t count) {
  const auto first = [&](int64_t index) { return ceil_div(count * index, mesh.replicas.size()); };
  return {first(replica), first(replica + 1) - first(replica)};
}

Json ask_first_rank(const Mesh& mesh, const std::function<Json()>& task) {
  Json answer;
  mesh.together([&] {
    if (mesh.world.is_first()) {
      answer = task();
    }
  });
  return mesh.world.broadcast(std::move(answer));
}

std::vector<Reply> sample_for(Audience audience, Policy& policy, const std::vector<Prompt>& prompts,
                              SamplingOptions options, const Watcher& watcher) {
  const Mesh& mesh = policy.sampling_mesh();
  const Range own = share_of_replica(mesh, mesh.replicas.rank(), std::ssize(prompts));
  options.first_prompt += own.begin;
  Sampled share = sample_share(policy, {prompts.begin() + own.begin, prompts.begin() + own.end()},
                               options, watcher);
  if (audience == Audience::kFirstRank) {
    Held<Reply> held;
    for (int64_t place = own.begin * options.group_size; Reply & reply : share.replies) {
      held[place++] = std::move(reply);
    }
    return gather_on_first_rank(mesh, std::move(held));
  }
  if (mesh.replicas.size() == 1) {
    return std::move(share.replies);
  }
  std::vector<Reply> replies;
  for (const Json& message : mesh.replicas.share(share.replies)) {
    for (const Json& reply : message) {
      replies.push_back(reply.get<Reply>());
    }
  }
  return replies;
}

}  // namespace inphase
