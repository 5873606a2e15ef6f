#pragma once

#include "layers/block.h"

// DeepSeek-V4's hyper-connections: parallel residual streams, mixed with per-token weights.
namespace inphase {

struct StreamOptions {
  int64_t streams = 1;
  int64_t sinkhorn_rounds = 0;
  float eps = 0;       // keeps weights above zero
  float norm_eps = 0;  // of the RMSNorm that precedes the mixing logits
};

/// Projects the normalised streams to mixing logits, in parts that each have a learned scale.
class StreamLogits {
 public:
  /// Its tensors are named `prefix` followed by "fn", "base" and "scale".
  StreamLogits(const LayerContext& context, const std::string& prefix, const StreamOptions& options,
               std::vector<int64_t> parts);

  /// From float32 [rows, streams * width].
  Tensors forward(const Tensor& streams) const;

 private:
  std::vector<int64_t> parts_;
  float norm_eps_;
  Parameter* projection_;
  Parameter* base_;
  Parameter* scale_;
};

/// The residual connection around a branch, whose input it puts through `norm`.
class HyperConnection : public Connection {
 public:
  HyperConnection(const LayerContext& context, const std::string& name,
                  const StreamOptions& options, RmsNorm norm);

  Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache,
                 const RunBranch& branch) const override;

 private:
  RmsNorm norm_;
  StreamOptions options_;
  StreamLogits logits_;
};

/// Collapses the streams into one, after the last block.
class HyperHead {
 public:
  HyperHead(const LayerContext& context, const std::string& name, const StreamOptions& options);

  Tensor forward(const Tensor& hidden) const;

 private:
  StreamOptions options_;
  StreamLogits logits_;
};

}  // namespace inphase
