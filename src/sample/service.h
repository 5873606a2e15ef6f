#pragma once

#include "sample/batcher.h"

namespace inphase {

/// What has become of a request since it was last reported.
struct Progress {
  int64_t id = 0;
  Reply reply;  // with just the new tokens
  int64_t reused_tokens = 0;
  std::vector<float> prompt_logprobs;  // with its first tokens
};

/// A sampler whose requests come and go, each with a distribution of its own. One thread must make
/// all the calls. Between them no step is in flight, so the weights may change.
class Service {
 public:
  /// Of the options, it takes those that concern speed and memory.
  Service(const Model& model, int64_t context, const SamplingOptions& options);

  /// And here the others. Returns the request's id.
  int64_t submit(Prompt prompt, const SamplingOptions& options);

  /// Frees its memory. A request that has ended is no fault.
  void cancel(int64_t id);

  /// Works for about so long, or until there is no more that it may do.
  std::vector<Progress> run(double seconds, bool only_begun);

  /// Has the running requests prefilled anew when they go on.
  void retract();

  void forget_prefixes() { batcher_.scheduler().forget_prefixes(); }

  int64_t running() { return std::ssize(batcher_.scheduler().running()); }
  int64_t seats() const { return decoder_.capacity().slots; }
  SamplerStats stats() const { return batcher_.stats(); }

 private:
  const Model& model_;
  int64_t context_;
  Decoder decoder_;
  SpeculationTuner tuner_;
  Batcher batcher_;
  std::map<int64_t, int64_t> reported_;  // tokens, for each request
};

}  // namespace inphase
