#pragma once

#include "layers/context.h"

// DeepSeek-V4's residual: several streams side by side, which each token mixes by its own weights.
namespace inphase {

struct StreamOptions {
  int64_t streams = 1;
  int64_t sinkhorn_rounds = 0;
  float eps = 0;       // keeps weights above zero
  float norm_eps = 0;  // of the norm that they are computed from
};

/// Computes logits from all streams, in parts that each have a scale.
class StreamLogits {
 public:
  /// Its tensors are `prefix` and fn, base and scale.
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

/// Takes the place of adding a branch's output to its input.
class HyperConnection {
 public:
  HyperConnection(const LayerContext& context, const std::string& name,
                  const StreamOptions& options);

  Tensor forward(const Tensor& hidden, const std::function<Tensor(const Tensor&)>& branch) const;

 private:
  StreamOptions options_;
  StreamLogits logits_;
};

/// Makes one stream of them all, after the last block.
class HyperHead {
 public:
  HyperHead(const LayerContext& context, const std::string& name, const StreamOptions& options);

  Tensor forward(const Tensor& hidden) const;

 private:
  StreamOptions options_;
  StreamLogits logits_;
};

}  // namespace inphase
