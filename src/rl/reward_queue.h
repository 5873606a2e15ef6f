#pragma once

#include <set>

#include "parallel/mesh.h"
#include "rl/hooks.h"

namespace inphase {

/// Has each group scored once, by its holder's leader. Only the holder gets the grades. Scoring can
/// overlap with sampling and with training.
class RewardQueue {
 public:
  RewardQueue(const Mesh& mesh, const RolloutHooks& hooks) : mesh_(mesh), hooks_(hooks) {}

  // On a leader:
  void submit(const Group& group);
  void poll(const std::vector<int64_t>& awaited = {});
  void wait_for(std::vector<int64_t> ids);
  bool is_known_to_be_kept(int64_t id) const;

  // On all ranks:
  void note_submitted(int64_t id) { submitted_.insert(id); }
  void forget(int64_t id);

  /// Submits the groups that no rank has submitted yet.
  void ensure_submitted(const std::vector<Group*>& groups);

  struct Judgement {
    std::map<int64_t, std::string> drop_reasons;  // by the dropped groups' ids
    Metrics counts;                               // the sums of the verdicts' counts
  };

  /// Waits for the groups' verdicts, and grades the samples of those that this rank holds.
  Judgement await(const std::vector<Group*>& groups);

 private:
  Judgement await_own(const std::vector<Group*>& groups);
  void pass_on_grades(const std::vector<Group*>& groups) const;

  const Mesh& mesh_;
  const RolloutHooks& hooks_;
  std::set<int64_t> submitted_;                    // by any rank
  std::map<int64_t, std::optional<Verdict>> own_;  // by this one
};

}  // namespace inphase
