#pragma once

#include <functional>

#include "sample/batcher.h"

namespace inphase {

/// Receives the replies to one prompt, as soon as the last of them has ended.
using GroupListener = std::function<void(int64_t prompt, std::vector<Reply> replies)>;

/// Optional callbacks during sampling. The two predicates are polled before every step.
struct Watcher {
  std::function<bool()> should_stop;  // if true, the call throws Interrupted
  GroupListener on_group;
  std::function<bool()> has_enough;  // if true, the call returns with partial replies
};

/// Samples batches of prompts from a model's live weights. The KV cache's memory and CUDA graphs
/// persist across calls but its contents do not, so the weights may change in between.
class Sampler {
 public:
  explicit Sampler(const Model& model) : model_(model) {}

  /// `group_size` replies for each prompt, prompt by prompt.
  std::vector<Reply> generate(const std::vector<Prompt>& prompts, const SamplingOptions& asked,
                              const Watcher& watcher = {});

  /// Opens a batcher for `episodes` multi-turn episodes, with room for sequences of at least
  /// `length` tokens. It is valid until the next call on this sampler.
  std::unique_ptr<Batcher> open_for_turns(int64_t length, int64_t episodes,
                                          const SamplingOptions& options);

  /// Makes such a batcher take sequences of `length` tokens, with its cache intact. Returns false
  /// if its slots leave too little memory for that.
  bool grow_for_turns(Batcher& batcher, int64_t length, int64_t episodes,
                      const SamplingOptions& options);

  const Model& model() const { return model_; }
  at::Device device() const { return model_.device(); }

  /// Statistics of the latest `generate`.
  const SamplerStats& stats() const { return stats_; }

  /// Frees the KV cache, unless it is too small to matter for training.
  void make_room_for_training();

  /// Always frees the cache and its CUDA graphs. Graphs capture the weights' addresses, so call
  /// this before the weights move.
  void release();

 private:
  using Planner = std::function<CacheCapacity(int64_t budget_bytes)>;

  std::unique_ptr<Batcher> open(const Planner& plan, const SamplingOptions& options);
  int64_t held_bytes() const;
  int64_t spare_bytes() const;
  int64_t budget_bytes(const SamplingOptions& options) const;

  VisitingState& visiting_state() const { return model_.parameters().visiting_state(); }

  const Model& model_;
  std::unique_ptr<Decoder> decoder_;
  SpeculationTuner tuner_;
  SamplerStats stats_;
  int64_t turn_length_ = 0;  // the longest length requested so far; later episodes will need it too
};

}  // namespace inphase
