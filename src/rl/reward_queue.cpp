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

void RewardQueue::ensure_submitted(const std::vector<const Group*>& groups) {
  mesh_.together([&] {
    for (const Group* group : groups) {
      const bool is_own = group->id % mesh_.replicas.size() == mesh_.replicas.rank();
      if (submitted_.insert(group->id).second && is_own && leads_replica(mesh_)) {
        submit(*group);
      }
    }
  });
}

Json RewardQueue::await_own(const std::vector<const Group*>& groups) {
  std::vector<int64_t> ids;
  for (const Group* group : groups) {
    if (own_.contains(group->id)) {
      ids.push_back(group->id);
    }
  }
  wait_for(ids);
  Json verdicts = Json::array();
  for (const int64_t id : ids) {
    verdicts.push_back(own_.extract(id).mapped().value_or(Verdict()));
  }
  return verdicts;
}

std::vector<Verdict> RewardQueue::await(const std::vector<const Group*>& groups) {
  ensure_submitted(groups);
  Json own;
  mesh_.together([&] { own = await_own(groups); });
  std::map<int64_t, Verdict> by_id;
  for (const Json& message : mesh_.world.share(own)) {
    for (const Json& entry : message) {
      by_id[entry["id"].get<int64_t>()] = entry.get<Verdict>();
    }
  }
  std::vector<Verdict> verdicts;
  for (const Group* group : groups) {
    submitted_.erase(group->id);
    const Verdict& verdict = verdicts.emplace_back(std::move(by_id.at(group->id)));
    require(verdict.grades.size() == group->samples.size(), "got ", verdict.grades.size(),
            " rewards for ", group->samples.size(), " replies");
  }
  return verdicts;
}

}  // namespace inphase
