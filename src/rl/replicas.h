#pragma once

#include "parallel/delivery.h"
#include "rl/hooks.h"
#include "rl/policy.h"

// Data-parallel sampling: each replica samples a share of the prompts. All ranks must call these,
// and if any stops or fails, all throw as in `Mesh::together`.
namespace inphase {

inline bool holds(const Mesh& mesh, const Group& group) {
  return group.holder == mesh.replicas.rank();
}

/// Hands each group over to the replica in its place of `holders`. One without a holder stays so.
void move_groups(const Mesh& mesh, std::vector<Group>& groups, const std::vector<int64_t>& holders);

/// Turns holders in the sampler's layout into holders in `mesh`, the trainer's. Of the replicas
/// that have sampled a group together, the first keeps it.
void hand_to_trainer(const Mesh& mesh, std::vector<Group>& groups);

/// Copies of the whole groups on the first rank, for a hook. The other ranks get none.
std::vector<Group> gather_groups(const Mesh& mesh, const std::vector<Group>& groups);

/// A replica's part of `count` things.
Range share_of_replica(const Mesh& mesh, int64_t replica, int64_t count);

/// Runs `task` on the first rank, and broadcasts its result.
Json ask_first_rank(const Mesh& mesh, const std::function<Json()>& task);

struct Sampled {
  std::vector<Reply> replies;
  std::vector<int64_t> ended;  // the prompts whose groups finished, in order of completion
};

/// Samples this replica's prompts, which start at `options.first_prompt` among all replicas'. That
/// is also how `ended` and the watcher count them.
///
/// All ranks call `watcher.should_stop`; only a replica's leader calls the other callbacks. If
/// `meanwhile` is set, the leader polls it while sampling runs on another thread.
Sampled sample_share(Policy& policy, const std::vector<Prompt>& prompts,
                     const SamplingOptions& options, const Watcher& watcher,
                     const std::function<void()>& meanwhile = {});

enum class Audience { kFirstRank, kAllRanks };

/// All ranks pass the same prompts. Those of the audience get every reply, and the others none.
std::vector<Reply> sample_for(Audience audience, Policy& policy, const std::vector<Prompt>& prompts,
                              SamplingOptions options, const Watcher& watcher);

}  // namespace inphase
