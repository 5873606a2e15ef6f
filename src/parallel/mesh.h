#pragma once

#include "core/error.h"
#include "parallel/lockstep.h"

namespace inphase {

/// The degrees of parallelism. From the fastest-varying rank index to the slowest: tp, cp, dp, pp.
struct ParallelLayout {
  int64_t dp = 1;
  int64_t tp = 1;
  int64_t cp = 1;
  int64_t pp = 1;
  bool sp = false;    // sequence parallelism: TP ranks shard the residual stream's rows
  bool fsdp = false;  // replicas shard the weights too, not only the optimizer's state
  bool overlap_grad_reduce = false;
  int64_t ep = 1;          // this many adjacent ranks shard the experts, those of tp included
  int64_t sampler_tp = 0;  // under FSDP, a multiple of `tp` for sampling; 0 leaves it at `tp`

  int64_t ranks() const { return dp * tp * cp * pp; }

  /// How many adjacent replicas make up one replica of the sampler.
  int64_t replicas_per_sampler() const { return std::max<int64_t>(sampler_tp / tp, 1); }

  /// The sampler's layout of the same ranks. Refuses a `sampler_tp` that does not fit.
  ParallelLayout of_sampler() const;

  /// The members of each group that `rank` belongs to, by name. Groups of one are omitted.
  std::map<std::string, std::vector<int64_t>> groups_of(int64_t rank) const;
};

/// What every rank throws when some rank's part of `Mesh::together` has failed.
class SharedFailure : public InputError {
 public:
  using InputError::InputError;
};

/// One rank's place in a layout. One device is a mesh of one.
struct Mesh {
  using Transports = std::map<std::string, std::shared_ptr<Transport>>;

  Mesh() = default;

  /// `transports` is keyed like `groups_of`. Without transports, a model can only be declared.
  Mesh(const ParallelLayout& layout, int64_t rank, const Transports& transports = {},
       std::shared_ptr<Traffic> counts = std::make_shared<Traffic>());

  /// The minimum over the TP and PP ranks that together hold one copy of the model.
  int64_t least_in_replica(int64_t value) const { return pp.least(tp.least(value)); }

  /// Runs `task` on this rank. If it throws on any rank, all ranks throw Interrupted or
  /// SharedFailure, and so stay in lockstep. A single rank just runs the task.
  void together(const std::function<void()>& task) const;

  ParallelLayout layout;
  std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>();
  std::shared_ptr<Lockstep> lockstep = std::make_shared<Lockstep>();
  RankGroup world;
  RankGroup tp;
  RankGroup cp;
  RankGroup dp;
  RankGroup replicas;         // dp and cp: the ranks with the same part of the model
  RankGroup ep;               // the part of EP beyond TP: the replicas that trade their tokens
  RankGroup expert_replicas;  // the replicas that also hold the same experts

  // Under FSDP, second groups like `replicas` and `expert_replicas`, so that all-gathers of
  // weights never queue behind reductions of gradients.
  RankGroup weights;
  RankGroup expert_weights;

  RankGroup pp;
  RankGroup pp_back;  // a second group for gradients, so opposing sends never block each other

  /// This rank's place in the sampler's layout, or null if that is the same. Only the groups that
  /// sampling uses can communicate.
  std::shared_ptr<const Mesh> sampler;
};

}  // namespace inphase
