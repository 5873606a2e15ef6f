#pragma once

#include "core/error.h"
#include "parallel/rank_group.h"

namespace inphase {

/// How a job is spread over its ranks. Neighbouring ranks differ in tp, then cp, dp and pp.
struct ParallelLayout {
  int64_t dp = 1;
  int64_t tp = 1;
  int64_t cp = 1;
  int64_t pp = 1;
  bool sp = false;    // between branches, the ranks of tp hold different rows
  bool fsdp = false;  // replicas share out the weights too, and not just the optimizer's state
  bool overlap_grad_reduce = false;
  int64_t ep = 1;  // so many neighbours among the ranks of cp and dp hold different experts

  int64_t ranks() const { return dp * tp * cp * pp; }

  /// For each of a mesh's groups that has several ranks: those in the group of `rank`.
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

  /// `transports` has the names of `groups_of`. Without them, a model can only be declared.
  Mesh(const ParallelLayout& layout, int64_t rank, const Transports& transports = {});

  /// Over the ranks that hold one copy of the model between them.
  int64_t least_in_replica(int64_t value) const { return pp.least(tp.least(value)); }

  /// Runs this rank's part of a task. If any rank's throws, all ranks throw, Interrupted or a
  /// SharedFailure, and so stay in step. A single rank just runs the task.
  void together(const std::function<void()>& task) const;

  ParallelLayout layout;
  std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>();
  RankGroup world;
  RankGroup tp;
  RankGroup cp;
  RankGroup dp;
  RankGroup replicas;  // dp and cp: the ranks with the same part of the model
  RankGroup ep;
  RankGroup expert_replicas;  // the replicas that also hold the same experts
  RankGroup pp;
  RankGroup
      pp_back;  // gradients have their own line, so that opposing sends never queue on each other
};

}  // namespace inphase
