#include "parallel/mesh.h"

#include <array>
#include <numeric>

namespace inphase {
namespace {

// The groups that the sampler's layout has of its own. It shares the world and the pipeline.
constexpr std::array<std::string_view, 3> kSamplerGroups = {"tp", "replicas", "ep"};
constexpr const char* kOfSampler = "sampler_";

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

ParallelLayout ParallelLayout::of_sampler() const {
  if (sampler_tp == 0 || sampler_tp == tp) {
    return {dp, tp, cp, pp, sp, fsdp, overlap_grad_reduce, ep};
  }
  const int64_t stage_ranks = ranks() / pp;
  require(fsdp,
          "--sampler-tp needs --fsdp; in other layouts the sampler reads the weights where "
          "they lie");
  require(sampler_tp % tp == 0, "--sampler-tp ", sampler_tp, " is not a multiple of --tp ", tp);
  require(stage_ranks % sampler_tp == 0, "--sampler-tp ", sampler_tp, " does not divide the ",
          stage_ranks, " ranks", pp > 1 ? " of a pipeline stage" : "");
  const int64_t expert_ranks = std::lcm(tp, ep);
  require(sampler_tp % expert_ranks == 0 || expert_ranks % sampler_tp == 0, "--sampler-tp ",
          sampler_tp, " must divide the ", expert_ranks,
          " ranks that share out the experts, or be a multiple of them");
  return {.dp = stage_ranks / sampler_tp, .tp = sampler_tp, .pp = pp, .ep = ep};
}

std::map<std::string, std::vector<int64_t>> ParallelLayout::groups_of(int64_t rank) const {
  std::map<std::string, std::vector<int64_t>> groups;
  for (const Axis& axis : axes_of(*this)) {
    for (int64_t place = 0; place < axis.size && axis.size > 1; ++place) {
      groups[axis.name].push_back(rank + (place - axis.place_of(rank)) * axis.stride);
    }
  }
  if (replicas_per_sampler() > 1) {
    for (auto& [name, members] : of_sampler().groups_of(rank)) {
      if (std::ranges::count(kSamplerGroups, name) > 0) {
        groups[kOfSampler + name] = std::move(members);
      }
    }
  }
  return groups;
}

Mesh::Mesh(const ParallelLayout& layout, int64_t rank, const Transports& transports,
           std::shared_ptr<Traffic> counts)
    : layout(layout), traffic(std::move(counts)) {
  for (const Axis& axis : axes_of(layout)) {
    std::shared_ptr<Transport> transport =
        transports.contains(axis.name) ? transports.at(axis.name) : nullptr;
    // Only TP's ranks capture the same graphs at the same time.
    if (transport && axis.group != &Mesh::tp) {
      transport = between_graphs(std::move(transport));
    }
    this->*axis.group =
        RankGroup(axis.name, axis.place_of(rank), axis.size, std::move(transport), traffic);
  }
  if (const ParallelLayout wider = layout.of_sampler(); wider.tp != layout.tp) {
    Transports own;
    for (const auto& [name, transport] : transports) {
      if (name.starts_with(kOfSampler)) {
        own[name.substr(std::string_view(kOfSampler).size())] = transport;
      } else if (name == "world" || name == "pp") {
        own[name] = transport;
      }
    }
    sampler = std::make_shared<Mesh>(wider, rank, own, traffic);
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
