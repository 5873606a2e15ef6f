#pragma once

#include "sample/adapter_slots.h"
#include "sample/batcher.h"

namespace inphase {

/// A request's progress since the last report.
struct Progress {
  int64_t id = 0;
  Reply reply;  // with just the new tokens
  int64_t reused_tokens = 0;
  std::vector<float> prompt_logprobs;  // only in the first report

  // With `top_logprobs`, for each of the new tokens, and for each of the scored ones:
  std::vector<Alternatives> alternatives;
  std::vector<Alternatives> prompt_alternatives;
};

/// A sampler whose requests come and go, each with a distribution of its own. One thread must make
/// all the calls. Between them no step is in flight, so the weights may change.
class Service {
 public:
  /// Reads only the options that concern speed and memory.
  Service(const Model& model, int64_t context, const SamplingOptions& options,
          int64_t most_adapters = 0);

  /// Reads the per-request options. Returns the request's id, or nullopt if it must wait, since
  /// other requests use `most_adapters` other adapters.
  std::optional<int64_t> submit(Prompt prompt, const SamplingOptions& options,
                                const std::shared_ptr<const FixedAdapter>& adapter = {});

  /// Frees the request's memory. Does nothing if it has already ended.
  void cancel(int64_t id);

  /// Runs for about `seconds`, or until nothing can be scheduled.
  std::vector<Progress> run(double seconds, bool only_begun);

  /// Preempts all running requests, so that they are prefilled again when they resume.
  void retract();

  void forget_prefixes() { batcher_.scheduler().forget_prefixes(); }

  int64_t running() { return std::ssize(batcher_.scheduler().running()); }
  int64_t seats() const { return decoder_.capacity().slots; }
  SamplerStats stats() const { return batcher_.stats(); }

 private:
  const Model& model_;
  int64_t context_;
  AdapterSlots adapters_;
  Decoder decoder_;
  SpeculationTuner tuner_;
  Batcher batcher_;
  std::map<int64_t, int64_t> reported_;  // how many tokens each request has reported
};

}  // namespace inphase
