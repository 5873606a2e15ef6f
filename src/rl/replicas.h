#pragma once

#include "parallel/split.h"
#include "rl/hooks.h"
#include "rl/policy.h"

// Sampling under several ranks. All of them call with the same prompts, each replica samples a
// share, and all get every reply. If any rank stops or fails, all throw as in `Mesh::together`.
namespace inphase {

/// Whether this rank speaks for its replica.
inline bool leads_replica(const Mesh& mesh) {
  return mesh.tp.is_first() && mesh.pp.is_first();
}

/// A replica's part of `count` things.
Range share_of_replica(const Mesh& mesh, int64_t replica, int64_t count);

/// What `task` returns on the first rank, on all ranks.
Json ask_first_rank(const Mesh& mesh, const std::function<Json()>& task);

struct Sampled {
  std::vector<Reply> replies;
  std::vector<int64_t> ended;  // the prompts whose replies have all ended, in that order
};

/// Only a replica's leader uses more of the watcher than `should_stop`, and only for its own share.
/// With `meanwhile`, which the leader then calls again and again, sampling has a thread of its own.
Sampled sample_everywhere(Policy& policy, const std::vector<Prompt>& prompts,
                          SamplingOptions options, const Watcher& watcher,
                          const std::function<void()>& meanwhile = {});

}  // namespace inphase
