#pragma once

#include <c10/core/Event.h>

#include "ops/step_mailbox.h"
#include "sample/draft_checker.h"
#include "sample/scheduler.h"

namespace inphase {

/// A decode step that the device may still be working on.
struct Step {
  std::vector<Sequence*> sequences;
  Tensor results;  // int32 [2, rows] on the host: tokens, and the bits of their log-probabilities
  Tensor routes;   // int32 [rows, layers, experts per token] on the host, if they are kept
  std::shared_ptr<c10::Event> done;

  /// Waits for the step, and hands its tokens to the scheduler.
  void report_to(Scheduler& scheduler) const;
};

/// The device's side of sampling: the cache, and the decode steps on it. Each slot's
/// latest token stays on the device, so a step can be queued before the one before it has finished.
class Decoder {
 public:
  Decoder(const Model& model, CacheCapacity capacity);

  const CacheCapacity& capacity() const { return capacity_; }
  Cache& cache() { return cache_; }
  DraftVocabulary& draft_vocabulary() { return draft_vocabulary_; }

  /// Takes on at least the pages of `capacity`, and its page table's width. The cache keeps its
  /// contents, and the graphs are captured anew. No step may be in flight.
  void grow_to(const CacheCapacity& capacity);

  void drop_graphs() {
    graphs_ = {};
    steered_outputs_.clear();
    steered_graphs_ = {};
  }

  /// Null unless there is room for speculation, and it can run on the decode kernels.
  DraftChecker* draft_checker() { return draft_checker_.get(); }

  /// Call before the first plain step of sequences that were prefilled or advanced by speculation.
  void take_over(const std::vector<Sequence*>& sequences);

  Step launch(std::vector<Sequence*> sequences, const SamplingOptions& options);

 private:
  void make_step_buffers();
  int64_t page_table_width(const std::vector<Sequence*>& sequences) const;
  std::shared_ptr<const RowAdapters> adapters_in(const Tensor& slots,
                                                 const SamplingOptions& options) const;
  Tensor forward(ops::Batch batch, const SamplingOptions& options);
  ops::SampledTokens draw(const Tensor& hidden, const Tensor& uniforms,
                          const std::vector<Sequence*>& sequences) const;
  ops::SampledTokens sample(ops::Batch batch, const Tensor& uniforms,
                            const std::vector<Sequence*>& sequences,
                            const SamplingOptions& options);
  void step_on_kernels(Step& step, const SamplingOptions& options);
  void step_as_prefill(Step& step, const SamplingOptions& options);

  const Model& model_;
  CacheCapacity capacity_;
  Cache cache_;
  DraftVocabulary draft_vocabulary_;
  Tensor latest_tokens_;  // int32 [all slots + 1]; padding rows use the last
  Tensor adapter_slots_;  // the same shape: where each sequence's adapter is, or -1

  std::unique_ptr<ops::cuda::StepMailbox> mailbox_;
  Tensor step_routes_;
  StepGraphs graphs_;

  // The graph of a steered step ends before the head, and leaves its output in a fixed place.
  struct SteeredOutput {
    Tensor slots;
    Tensor uniforms;
    Tensor hidden;
  };
  StepGraphs steered_graphs_;
  std::map<int64_t, SteeredOutput> steered_outputs_;  // by the graph's key

  std::unique_ptr<DraftChecker> draft_checker_;
};

}  // namespace inphase
