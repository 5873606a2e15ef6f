#pragma once

#include "bindings/bindings.h"
#include "rl/hooks.h"

namespace inphase::bindings {

/// The `converse` method of `partner`, which names each turn by its episode and its number.
inline Conversation conversation_with(py::handle partner) {
  using Key = std::pair<int64_t, int64_t>;
  using News = std::pair<std::vector<std::pair<Key, Row>>, int64_t>;
  return [converse = method<News>(partner, "converse")](const std::vector<Answer>& answers) {
    std::map<Key, Reply> replies;
    for (const auto& [id, reply] : answers) {
      replies[{id.episode, id.number}] = reply;
    }
    auto [rows, episodes] = converse(replies);
    Requests requests = {.episodes = episodes};
    for (auto& [key, row] : rows) {
      requests.turns.push_back(
          {{key.first, key.second}, {std::move(row.tokens), row.max_new_tokens}});
      requests.turns.back().prompt.images = std::move(row.images);
      requests.turns.back().prompt.grammar = std::move(row.grammar);
    }
    return requests;
  };
}

}  // namespace inphase::bindings
