#pragma once

#include "parallel/split.h"
#include "rl/hooks.h"
#include "rl/policy.h"

// Data-parallel sampling. All ranks pass the same prompts, each replica samples a share, and all
// get every reply. If any rank stops or fails, all throw as in `Mesh::together`.
namespace inphase {

/// Whether this rank is its replica's leader: the first in both TP and PP.
inline bool leads_replica(const Mesh& mesh) {
  return mesh.tp.is_first() && mesh.pp.is_first();
}

/// A replica's part of `count` things.
Range share_of_replica(const Mesh& mesh, int64_t replica, int64_t count);

/// Runs `task` on the first rank, and broadcasts its result.
Json ask_first_rank(const Mesh& mesh, const std::function<Json()>& task);

struct Sampled {
  std::vector<Reply> replies;
  std::vector<int64_t> ended;  // the prompts whose groups finished, in order of completion
};

/// All ranks call `watcher.should_stop`; only a replica's leader calls the other callbacks, for its
/// own prompts. If `meanwhile` is set, the leader polls it while sampling runs on another thread.
Sampled sample_everywhere(Policy& policy, const std::vector<Prompt>& prompts,
                          SamplingOptions options, const Watcher& watcher,
                          const std::function<void()>& meanwhile = {});

}  // namespace inphase
