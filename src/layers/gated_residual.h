#pragma once

#include "layers/ngram_embedding.h"

// Qwen4's residual streams, from which a branch reads and to which it writes through gates.
namespace inphase {

struct GatedResidualOptions {
  ops::NormOptions norm;  // its groups are the streams
  int64_t rank;           // of the network that makes the gates for reading
};

/// Norms the streams, and takes their mean with a gate for each element.
class StreamMixer {
 public:
  struct Result {
    Tensor mixed;
    Tensor residual;      // the streams again, as `ops::NormResult` has them
    Tensor write_logits;  // [rows, streams], if it writes
  };

  StreamMixer(const LayerContext& context, const std::string& name,
              const GatedResidualOptions& options, bool writes);

  Result forward(const Tensor& hidden) const;

 private:
  int64_t streams_;
  std::vector<int64_t> reduced_parts_;  // the low rank, the logits for writing, and padding
  RmsNorm norm_;
  Linear down_;
  Linear up_;
};

class GatedResidual : public Connection {
 public:
  /// `ngrams` are added to the streams first. A `collapse` mixes them into one at the end.
  GatedResidual(std::optional<NgramEmbedding> ngrams, StreamMixer mixer,
                std::optional<StreamMixer> collapse)
      : ngrams_(std::move(ngrams)), mixer_(std::move(mixer)), collapse_(std::move(collapse)) {}

  Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache,
                 const RunBranch& branch) const override;
  bool has_decode_kernels() const override { return !ngrams_ || ngrams_->has_decode_kernels(); }
  void add_costs(BranchCosts& costs) const override;

 private:
  std::optional<NgramEmbedding> ngrams_;
  StreamMixer mixer_;
  std::optional<StreamMixer> collapse_;
};

}  // namespace inphase
