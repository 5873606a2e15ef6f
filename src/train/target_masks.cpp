#include "train/target_masks.h"

#include <unordered_map>

#include "core/error.h"

namespace inphase {
namespace {

/// One constraint's tokens, as far as they hold targets.
struct GrammarReplay {
  const Example* example;
  const Constraint* constraint;
  Matcher matcher;
  int64_t fed;    // the example's first token that the matcher has yet to see
  Range targets;  // those that still lack a mask
};

std::vector<GrammarReplay> plan_replays(const std::vector<TargetPlace>& targets) {
  std::vector<GrammarReplay> replays;
  for (int64_t index = 0; index < std::ssize(targets); ++index) {
    const auto [example, token] = targets[index];
    for (const Constraint& constraint : example->constraints) {
      if (token < constraint.first_token || token >= constraint.first_token + constraint.tokens) {
        continue;
      }
      if (replays.empty() || replays.back().constraint != &constraint) {
        replays.push_back(
            {example, &constraint, {constraint.grammar}, constraint.first_token, {index, 0}});
      }
      ++replays.back().targets.size;
      break;
    }
  }
  return replays;
}

/// Numbers masks in the order in which they first come.
class DistinctMasks {
 public:
  int64_t number_of(const Tensor& mask) {
    std::string bytes(static_cast<const char*>(mask.const_data_ptr()), mask.numel());
    return numbers_.try_emplace(std::move(bytes), std::ssize(numbers_)).first->second;
  }

  Tensor stacked() const {
    Tensor all = at::empty({std::ssize(numbers_), std::ssize(numbers_.begin()->first)}, at::kByte);
    for (const auto& [bytes, number] : numbers_) {
      std::ranges::copy(bytes, static_cast<char*>(all[number].data_ptr()));
    }
    return all;
  }

 private:
  std::unordered_map<std::string, int64_t> numbers_;
};

}  // namespace

ops::TokenMasks target_masks(const std::vector<TargetPlace>& targets) {
  std::vector<GrammarReplay> replays = plan_replays(targets);
  if (replays.empty()) {
    return {};
  }
  const Grammars* grammars = replays.front().example->grammars;
  require(grammars != nullptr, "a reply was sampled under a grammar, which this run cannot read");
  DistinctMasks distinct;
  std::vector<int64_t> of_rows(targets.size(), -1);
  // All replays take a step together, so that their masks are found in parallel.
  while (!replays.empty()) {
    std::vector<Grammars::Move> moves;
    for (GrammarReplay& replay : replays) {
      const auto tokens = replay.example->tokens.begin();
      const int64_t end = targets[replay.targets.begin].token;
      moves.push_back({&replay.matcher, {tokens + std::exchange(replay.fed, end), tokens + end}});
    }
    const Tensor masks = grammars->advance(moves);
    for (int64_t index = 0; GrammarReplay & replay : replays) {
      require(replay.matcher.failure.empty(),
              "a reply does not follow the grammar that it was sampled under: ",
              replay.matcher.failure);
      of_rows[replay.targets.begin++] = distinct.number_of(masks[index++]);
      --replay.targets.size;
    }
    std::erase_if(replays, [](const GrammarReplay& replay) { return replay.targets.size == 0; });
  }
  return {distinct.stacked(), at::tensor(at::ArrayRef(of_rows))};
}

}  // namespace inphase
