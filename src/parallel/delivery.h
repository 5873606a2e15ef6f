#pragma once

#include <map>

#include "parallel/mesh.h"
#include "parallel/split.h"

// Sends host data to the ranks that need it, and to no others.
namespace inphase {

/// A rank's part of a list that is spread over ranks, by the items' places in the whole list.
template <typename T>
using Held = std::map<int64_t, T>;

/// Hands each item over to the ranks that `receivers` names for its place. Returns the items that
/// this rank then has. `T` must convert to and from Json.
template <typename T>
Held<T> deliver(const RankGroup& group, Held<T> items,
                const std::function<Range(int64_t place)>& receivers) {
  Held<T> own;
  std::vector<Json> sent(group.size());
  for (auto& [place, item] : items) {
    const Range ranks = receivers(place);
    for (int64_t rank = ranks.begin; rank < ranks.end(); ++rank) {
      if (rank != group.rank()) {
        sent[rank].push_back(Json::array({place, item}));
      }
    }
    T taken = std::move(item);  // which frees what is only sent
    if (ranks.meet({group.rank(), 1}).size > 0) {
      own.emplace(place, std::move(taken));
    }
  }
  for (const Json& message : group.exchange(std::move(sent))) {
    for (const Json& entry : message) {
      own.emplace(entry[0].get<int64_t>(), entry[1].get<T>());
    }
  }
  return own;
}

/// Whether this rank is its replica's leader: the first in both TP and PP.
inline bool leads_replica(const Mesh& mesh) {
  return mesh.tp.is_first() && mesh.pp.is_first();
}

/// The leader's message, on all ranks of its replica.
inline Json from_leader(const Mesh& mesh, Json message) {
  return mesh.pp.broadcast(mesh.tp.broadcast(std::move(message)));
}

/// All replicas' items, in order, on the first rank. The other ranks get none.
template <typename T>
std::vector<T> gather_on_first_rank(const Mesh& mesh, Held<T> items) {
  std::vector<T> all;
  if (leads_replica(mesh)) {
    const auto first = [](int64_t /*place*/) { return Range{0, 1}; };
    for (auto& [place, item] : deliver(mesh.replicas, std::move(items), first)) {
      all.push_back(std::move(item));
    }
  }
  return all;
}

}  // namespace inphase
