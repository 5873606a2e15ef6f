#pragma once

#include <functional>

#include "sample/batcher.h"

namespace inphase {

/// Receives the replies to one prompt, as soon as the last of them has ended.
using GroupListener = std::function<void(int64_t prompt, std::vector<Reply> replies)>;

/// The caller's part in sampling. Any of it may be left out. The questions come before every step.
struct Watcher {
  std::function<bool()> should_stop;  // then the call throws Interrupted
  GroupListener on_group;
  std::function<bool()> has_enough;  // then the call returns the replies as far as they have come
};

/// Samples whole lists of prompts from a model's live weights. The cache and its graphs are kept
/// from call to call, but nothing in the cache outlives a call, so the weights may change in
/// between.
class Sampler {
 public:
  explicit Sampler(const Model& model) : model_(model) {}

  /// `group_size` replies for each prompt, prompt by prompt.
  std::vector<Reply> generate(const std::vector<Prompt>& prompts, const SamplingOptions& options,
                              const Watcher& watcher = {});

  /// For turns of so many episodes, of at least `length` tokens. It serves until the next call.
  std::unique_ptr<Batcher> open_for_turns(int64_t length, int64_t episodes,
                                          const SamplingOptions& options);

  const Model& model() const { return model_; }
  at::Device device() const { return model_.device(); }

  /// Of the latest `generate`.
  const SamplerStats& stats() const { return stats_; }

  /// Gives the cache's memory back, unless it is so small a part that training will not miss it.
  void make_room_for_training();

  /// Gives it back in any case. Graphs hold the weights' addresses, so this must precede a move.
  void release();

 private:
  using Planner = std::function<CacheCapacity(int64_t budget_bytes)>;

  std::unique_ptr<Batcher> open(const Planner& plan, const SamplingOptions& options);
  int64_t held_bytes() const;

  const Model& model_;
  std::unique_ptr<Decoder> decoder_;
  SpeculationTuner tuner_;
  SamplerStats stats_;
  int64_t turn_length_ = 0;  // the most that room was asked for, which later episodes will need too
};

}  // namespace inphase
