#pragma once

#include "models/model.h"
#include "sample/sequence.h"

namespace inphase {

/// The sampling parameters of each row of a step, run-length encoded.
class RowDistributions {
 public:
  RowDistributions() = default;

  /// With one row for each sequence.
  explicit RowDistributions(const std::vector<Sequence*>& sequences);

  void append(ops::Distribution distribution, int64_t rows) {
    if (runs_.empty() || runs_.back().distribution != distribution) {
      runs_.push_back({distribution, rows_});
    }
    rows_ += rows;
  }

  /// The distribution that all rows share, if there is one.
  std::optional<ops::Distribution> common() const {
    return runs_.size() == 1 ? std::optional(runs_.front().distribution) : std::nullopt;
  }

  /// A token for each row of `hidden`. Padding rows use the last run's distribution.
  ops::SampledTokens draw(const Model& model, const Tensor& hidden, const Tensor& uniforms) const {
    return draw_from(model.head().logits(hidden), uniforms, model.numerics());
  }
  ops::SampledTokens draw_from(const Tensor& all_logits, const Tensor& uniforms,
                               ops::Numerics numerics) const;

 private:
  struct Run {
    ops::Distribution distribution;
    int64_t first_row;
  };

  std::vector<Run> runs_;
  int64_t rows_ = 0;
};

/// Int32 [2, rows]: the tokens, and the bits of their log-probabilities.
inline Tensor as_integers(const ops::SampledTokens& sampled) {
  return at::stack({sampled.tokens, sampled.logprobs.view(at::kInt)});
}

/// A stable sort that makes sequences with the same distribution adjacent.
void sort_by_distribution(std::vector<Sequence*>& sequences);

}  // namespace inphase
