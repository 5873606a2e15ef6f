#pragma once

#include "layers/head.h"
#include "rl/sequences.h"

// The losses of Tinker's API. Each is a sum over the targets that a client names.
namespace inphase {

struct DatumLossOptions {
  enum class Kind { kCrossEntropy, kImportanceSampling, kPpo, kCispo, kDro, kGspo };

  Kind kind{};
  double clip_low{};  // bounds of the probability ratio
  double clip_high{};
  double beta{};  // DRO's
};

/// Float32, with a value for each target. Those that the loss does not read may be anything.
struct DatumTargets {
  Tensor weights;
  Tensor logprobs;  // the sampler's
  Tensor advantages;
  Tensor ratio_mask;  // not 0 for the targets in GSPO's ratio

  DatumTargets map(const std::function<Tensor(const Tensor&)>& change) const {
    return {change(weights), change(logprobs), change(advantages), change(ratio_mask)};
  }
};

/// The loss of several requests, whose targets are numbered one request after the other.
class DatumLoss : public TokenLoss {
 public:
  struct Request {
    DatumLossOptions options;
    Range targets;
  };

  /// `targets` are on the host. `datums` has each datum's number of targets.
  DatumLoss(std::vector<Request> requests, DatumTargets targets, Sequences datums,
            at::Device device);

  bool needs_preview() const override;
  void preview(const Tensor& logprobs, int64_t first) const override;
  Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const override;
  bool depends_on_entropy() const override { return false; }

  /// After the passes: all targets' log-probabilities, on the device.
  const Tensor& logprobs() const { return logprobs_; }

  /// Each request's loss, from all log-probabilities on the host.
  std::vector<double> sums(const Tensor& logprobs) const;

 private:
  Tensor sequence_log_ratios(const Tensor& logprobs) const;

  std::vector<Request> requests_;
  DatumTargets on_host_;
  DatumTargets on_device_;
  Sequences datums_;
  Tensor logprobs_;
  Tensor sequence_log_ratios_;  // for GSPO: each target has its datum's
};

}  // namespace inphase
