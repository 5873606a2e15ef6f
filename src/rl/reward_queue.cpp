#include "rl/reward_queue.h"

#include "rl/replicas.h"

namespace inphase {

void RewardQueue::submit(const Group& group) {
  own_[group.id].reset();
  hooks_.submit(group);
}

void RewardQueue::poll(const std::vector<int64_t>& awaited) {
  for (Verdict& verdict : hooks_.verdicts(awaited)) {
    if (const auto found = own_.find(verdict.id); found != own_.end()) {
      found->second = std::move(verdict);
    }
  }
}

void RewardQueue::wait_for(std::vector<int64_t> ids) {
  const auto has_verdict = [&](int64_t id) { return own_.at(id).has_value(); };
  for (std::erase_if(ids, has_verdict); !ids.empty(); std::erase_if(ids, has_verdict)) {
    if (hooks_.should_stop && hooks_.should_stop()) {
      throw Interrupted();
    }
    poll(ids);
  }
}

bool RewardQueue::is_known_to_be_kept(int64_t id) const {
  const std::optional<Verdict>& verdict = own_.at(id);
  return verdict && verdict->drop_reason.empty();
}

void RewardQueue::forget(int64_t id) {
  submitted_.erase(id);
  if (own_.erase(id) > 0) {
    hooks_.withdraw(id);
  }
}

void RewardQueue::ensure_submitted(const std::vector<Group*>& groups) {
  mesh_.together([&] {
    for (const Group* group : groups) {
      if (submitted_.insert(group->id).second && holds(mesh_, *group) && leads_replica(mesh_)) {
        submit(*group);
      }
    }
  });
}

RewardQueue::Judgement RewardQueue::await_own(const std::vector<Group*>& groups) {
  std::vector<Group*> own;
  std::vector<int64_t> ids;
  for (Group* group : groups) {
    if (own_.contains(group->id)) {
      own.push_back(group);
      ids.push_back(group->id);
    }
  }
  wait_for(ids);
  Judgement judgement;
  for (Group* group : own) {
    Verdict verdict = own_.extract(group->id).mapped().value_or(Verdict());
    require(verdict.grades.size() == group->samples.size(), "got ", verdict.grades.size(),
            " rewards for ", group->samples.size(), " replies");
    for (size_t index = 0; index < group->samples.size(); ++index) {
      group->samples[index].grade = std::move(verdict.grades[index]);
    }
    if (!verdict.drop_reason.empty()) {
      judgement.drop_reasons[group->id] = verdict.drop_reason;
    }
    for (const auto& [name, value] : verdict.counts) {
      judgement.counts[name] += value;
    }
  }
  return judgement;
}

/// From a leader to the other ranks of its replica, which have the same samples.
void RewardQueue::pass_on_grades(const std::vector<Group*>& groups) const {
  if (mesh_.tp.size() * mesh_.pp.size() == 1) {
    return;
  }
  Json grades;
  for (const Group* group : groups) {
    for (const Sample& sample : group->samples) {
      grades.push_back(sample.grade);
    }
  }
  grades = from_leader(mesh_, std::move(grades));
  size_t next = 0;
  for (Group* group : groups) {
    for (Sample& sample : group->samples) {
      grades.at(next++).get_to(sample.grade);
    }
  }
}

RewardQueue::Judgement RewardQueue::await(const std::vector<Group*>& groups) {
  ensure_submitted(groups);
  Judgement own;
  mesh_.together([&] { own = await_own(groups); });
  pass_on_grades(groups);
  for (const Group* group : groups) {
    submitted_.erase(group->id);
  }
  Judgement all = {.counts = sum_over(mesh_.world, own.counts)};
  for (const Json& message :
       mesh_.world.share(own.drop_reasons.empty() ? Json() : Json(own.drop_reasons))) {
    if (!message.is_null()) {
      all.drop_reasons.merge(message.get<decltype(all.drop_reasons)>());
    }
  }
  return all;
}

}  // namespace inphase
