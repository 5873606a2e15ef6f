#pragma once

#include "sample/decoder.h"
#include "sample/speculation_tuner.h"

namespace inphase {

struct SamplerStats {
  int64_t prefill_tokens = 0;
  int64_t decode_steps = 0;  // plain and speculative
  int64_t speculative_steps = 0;
  int64_t preemptions = 0;
  int64_t cache_bytes = 0;
};

// These refuse what cannot be sampled. `index` names the prompt in the message.
void check_options(const Model& model, const SamplingOptions& options);
void check_prompt(const Model& model, const Prompt& prompt, size_t index,
                  const SamplingOptions& options);

/// Refuses a reply whose grammar failed.
void check_reply(const Reply& reply);

/// Continuous batching: it runs a scheduler's jobs on a decoder, one step at a time.
class Batcher {
 public:
  /// The scheduler uses `capacity`, which must not exceed the decoder's. The options are those of
  /// `settle_speculation`.
  Batcher(const Model& model, Decoder& decoder, SpeculationTuner& tuner, CacheCapacity capacity,
          SamplingOptions options);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  Scheduler& scheduler() { return scheduler_; }
  const CacheCapacity& capacity() const { return capacity_; }
  SamplerStats stats() const;

  /// Admits what fits, and takes a step. Returns false if there was nothing that it could run.
  bool advance(bool only_begun = false);

  /// Takes on a capacity with the same slots, and no fewer pages. All sequences keep their caches.
  void grow_to(const CacheCapacity& capacity);

  /// Waits for any step in flight.
  void settle() { take_results(0); }

 private:
  void remember_prefixes(const std::vector<Sequence*>& sequences);
  void take_step(const std::vector<Sequence*>& sequences, bool speculates);
  void take_results(size_t steps_left);

  const Model& model_;
  Decoder& decoder_;
  SpeculationTuner& tuner_;
  CacheCapacity capacity_;
  SamplingOptions options_;
  Scheduler scheduler_;
  std::deque<Step> in_flight_;
  bool has_speculated_ = false;  // since the last plain step
  SamplerStats stats_;
};

}  // namespace inphase
