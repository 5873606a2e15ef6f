#pragma once

#include <c10/core/Event.h>

#include "models/model.h"
#include "ops/graphs.h"
#include "sample/scheduler.h"

namespace inphase {

/// A decode step that the device may still be working on.
struct Step {
  std::vector<Sequence*> sequences;
  Tensor results;  // int32 [2, rows] on the host: tokens, and the bits of their log-probabilities
  Tensor routes;   // int32 [rows, layers, experts per token] on the host, if they are kept
  std::optional<c10::Event> done;

  /// Waits for the step, and hands its tokens to the scheduler.
  void report_to(Scheduler& scheduler) const;
};

/// The device's side of sampling: the cache, and the forward passes that fill it. Each slot's
/// latest token stays on the device, so a step can be queued before the one before it has finished.
class Decoder {
 public:
  Decoder(const Model& model, CacheCapacity capacity);

  const CacheCapacity& capacity() const { return capacity_; }

  /// Caches all but the last of each group's tokens, in passes of bounded size; the next
  /// decode step reads the last one. Returns the number of tokens that were computed.
  int64_t prefill(const std::vector<Siblings>& groups, const SamplingOptions& options);

  Step launch(std::vector<Sequence*> sequences, const SamplingOptions& options);

 private:
  /// Consecutive tokens of a group's history.
  struct Piece {
    const Siblings* group;
    ops::Span span;
  };

  void run_prefill(const std::vector<Piece>& pieces, bool keep_routes);
  void fork(const std::vector<Siblings>& groups);
  Tensor sample(ops::Batch batch, const Tensor& uniforms, const SamplingOptions& options);
  Tensor step_on_kernels(const std::vector<Sequence*>& sequences, const SamplingOptions& options);
  Tensor step_as_prefill(const std::vector<Sequence*>& sequences, const SamplingOptions& options);

  const Model& model_;
  CacheCapacity capacity_;
  Cache cache_;
  Tensor latest_tokens_;  // int32 [slots + 1]; padding rows use the last

  // A graph reads and writes fixed addresses, and has these options built in.
  Tensor step_inputs_;
  Tensor step_results_;
  Tensor step_routes_;
  std::unique_ptr<ops::Graphs> graphs_;
  std::pair<ops::Distribution, bool> graphs_options_;  // the latter is `keep_routes`
};

/// Under EP, every forward pass of a sampler needs all ranks of its group. So a rank that has no
/// more to sample, for whatever reason, calls this, which returns when none has.
void serve_other_samplers(const Model& model);

}  // namespace inphase
