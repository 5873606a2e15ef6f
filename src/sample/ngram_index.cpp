#include "sample/ngram_index.h"

namespace inphase {
namespace {

// This bounds the memory, and the pause when the table grows. A full index starts afresh.
constexpr size_t kMostContexts = 500'000;

/// Calls visit(length, hash) for each context that the text ends in, the shortest first.
template <typename Visit>
void for_each_context(std::span<const int32_t> text, Visit visit) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15ULL;
  uint64_t hash = 1;
  int64_t hashed = 0;
  for (const int64_t length : NgramIndex::kContextLengths) {
    if (length > std::ssize(text)) {
      return;
    }
    while (hashed < length) {
      hash = hash * kOddMultiplier + static_cast<uint32_t>(text[text.size() - ++hashed]);
    }
    visit(length, hash);
  }
}

}  // namespace

void NgramIndex::add(std::span<const int32_t> text, int64_t first) {
  if (tallies_.size() > kMostContexts) {
    tallies_.clear();
  }
  for (int64_t position = first; position < std::ssize(text); ++position) {
    for_each_context(text.first(position), [&](int64_t /*length*/, uint64_t hash) {
      Tally& tally = tallies_[hash];
      tally.lead += tally.token == text[position] ? 1 : -1;
      if (tally.lead <= 0) {
        tally = {text[position], 1};
      }
    });
  }
}

Tokens NgramIndex::guess(Tokens text, int64_t count, int64_t shortest) const {
  Tokens guesses;
  while (std::ssize(guesses) < count) {
    const Tally* best = nullptr;
    for_each_context(text, [&](int64_t length, uint64_t hash) {
      if (const auto found = tallies_.find(hash); found != tallies_.end() && length >= shortest) {
        best = &found->second;
      }
    });
    if (best == nullptr) {
      break;
    }
    guesses.push_back(best->token);
    text.push_back(best->token);
  }
  return guesses;
}

}  // namespace inphase
