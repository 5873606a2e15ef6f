#include "parallel/mesh.h"

#include <numeric>

namespace inphase {
namespace {

struct Axis {
  const char* name;
  RankGroup Mesh::*group;
  int64_t size;
  int64_t stride;

  int64_t place_of(int64_t rank) const { return rank / stride % size; }
};

std::vector<Axis> axes_of(const ParallelLayout& layout) {
  const int64_t replicas = layout.dp * layout.cp;
  const int64_t stage_ranks = layout.ranks() / layout.pp;
  std::vector<Axis> axes = {
      {"world", &Mesh::world, layout.ranks(), 1},
      {"tp", &Mesh::tp, layout.tp, 1},
      {"cp", &Mesh::cp, layout.cp, layout.tp},
      {"dp", &Mesh::dp, layout.dp, layout.tp * layout.cp},
      {"replicas", &Mesh::replicas, replicas, layout.tp},
      {"pp", &Mesh::pp, layout.pp, stage_ranks},
      {"pp_back", &Mesh::pp_back, layout.pp, stage_ranks},
  };
  require(stage_ranks % layout.ep == 0, "--ep ", layout.ep, " does not divide the ", stage_ranks,
          " ranks", layout.pp > 1 ? " of a pipeline stage" : "");
  // TP's ranks always hold different experts, so only the rest of EP reaches across replicas.
  const int64_t across = layout.ep / std::gcd(layout.ep, layout.tp);
  const int64_t expert_replicas = replicas / across;
  if (across > 1) {
    axes.push_back({"ep", &Mesh::ep, across, layout.tp});
    axes.push_back(
        {"expert_replicas", &Mesh::expert_replicas, expert_replicas, layout.tp * across});
  }
  if (layout.fsdp) {
    axes.push_back({"weights", &Mesh::weights, replicas, layout.tp});
  }
  if (layout.fsdp && across > 1) {
    axes.push_back({"expert_weights", &Mesh::expert_weights, expert_replicas, layout.tp * across});
  }
  return axes;
}

}  // namespace

std::map<std::string, std::vector<int64_t>> ParallelLayout::groups_of(int64_t rank) const {
  std::map<std::string, std::vector<int64_t>> groups;
  for (const Axis& axis : axes_of(*this)) {
    for (int64_t place = 0; place < axis.size && axis.size > 1; ++place) {
      groups[axis.name].push_back(rank + (place - axis.place_of(rank)) * axis.stride);
    }
  }
  return groups;
}

Mesh::Mesh(const ParallelLayout& layout, int64_t rank, const Transports& transports)
    : layout(layout) {
  for (const Axis& axis : axes_of(layout)) {
    const auto found = transports.find(axis.name);
    this->*axis.group = RankGroup(axis.name, axis.place_of(rank), axis.size,
                                  found == transports.end() ? nullptr : found->second, traffic);
  }
  if (ep.size() == 1) {
    expert_replicas = replicas;
    expert_weights = weights;
  }
}

void Mesh::together(const std::function<void()>& task) const {
  if (world.size() == 1) {
    task();
    return;
  }
  Json outcome;  // null for success, true if interrupted, or else an error message
  try {
    task();
  } catch (const RanksLost&) {
    throw;
  } catch (const Interrupted&) {
    outcome = true;
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    outcome = c10::str("on rank ", world.rank(), ": ", text.substr(0, text.find('\n')));
  }

  std::vector<Json> outcomes;
  try {
    if (!world.any(!outcome.is_null())) {
      return;
    }
    outcomes = world.share(outcome);
  } catch (const RanksLost& lost) {
    throw outcome.is_string() ? RanksLost(outcome.get<std::string>()) : lost;
  }
  for (const Json& other : outcomes) {
    if (other.is_string()) {
      throw SharedFailure(other.get<std::string>());
    }
  }
  throw Interrupted();
}

}  // namespace inphase
