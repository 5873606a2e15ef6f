#pragma once

#include "sample/capacity.h"
#include "sample/drafts.h"
#include "sample/kernel_step.h"

namespace inphase {

/// A speculative step on the decode kernels, as two graphs. In the first the MTP head guesses,
/// and the model draws a token for each row. In the second the rows that stand enter the cache,
/// while the host plans the next step. So nothing is rolled back, and plain steps can follow or
/// precede it.
class DraftChecker {
 public:
  DraftChecker(const Model& model, Cache& cache, const DraftVocabulary& vocabulary,
               CacheCapacity capacity);

  static bool serves(const Model& model) {
    return model.has_decode_kernels() && !model.cache_layout().has_sparse_attention;
  }

  /// Returns int32 [3, padded sequences, rows of each] on the host: the token that each row read,
  /// the one drawn after it, and the bits of that one's log-probability.
  Tensor check(const std::vector<Sequence*>& sequences, const std::vector<Tokens>& drafts,
               const SamplingOptions& options);

 private:
  /// Views of one buffer, which one copy brings to the device.
  struct Buffer {
    Buffer(const Tensor& all, int64_t sequences, int64_t width, int64_t pages_per_sequence);

    static int64_t size(int64_t rows, int64_t pages_per_sequence) {
      return StepInputs::size(rows, pages_per_sequence) + 3 * rows;
    }

    Tensor tokens() const { return results[0]; }

    StepInputs inputs;
    Tensor results;
  };

  /// What the first graph leaves for the second.
  struct Pass {
    ops::Drafts drafts;
    ops::Batch batch;
    Tensor hidden;
  };

  void guess(const Buffer& buffer) const;
  void verify(const Buffer& buffer, const RowDistributions& distributions, Pass& pass) const;
  void commit(const Buffer& buffer, const Pass& pass, bool predicts) const;

  const Model& model_;
  const Cache& cache_;
  const DraftVocabulary& vocabulary_;
  int64_t pages_per_sequence_;
  int32_t padding_slot_;  // only the MTP head touches it, and for that there is a backup slot
  Tensor buffer_;
  StepGraphs graphs_;
};

}  // namespace inphase
