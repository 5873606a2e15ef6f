#pragma once

#include "kernels/split_norm.h"

// What lies around the experts' GEMMs in a decode step.
namespace inphase::kernels {

inline constexpr int kMostTopKExperts = 1024;
inline constexpr int kMostTopKChoices = 32;

/// Each token's best experts, the best first. Ties go to the lower number.
struct TopKRouting {
  const float* logits;  // [rows, experts]
  int rows;
  int experts;    // at most kMostTopKExperts
  int per_token;  // at most kMostTopKChoices

  /// If null, the scores are a softmax. Otherwise they are sigmoids, and this is added to them for
  /// the choice alone.
  const float* selection_bias;

  bool normalise;  // the chosen experts' weights add up to `scale`
  float scale;
  int64_t* choices;  // [rows, per_token]
  float* weights;    // the same
};

void route_top_k(const TopKRouting& op, cudaStream_t stream);

/// For each token, the residual plus the shared expert's result plus its copies' weighted results.
struct ExpertSum {
  Input copies;          // [rows * per_token, width]
  const float* weights;  // [rows, per_token]; null if the copies are weighed already
  Input residual;        // may be null, as may the next two
  Input shared;
  Input shared_gate;  // the sigmoid of its first column weighs `shared`
  int rows;
  int per_token;
  int width;       // a multiple of 8
  NormStart norm;  // of the sum
};

int expert_sum_norm_parts(int width);

void sum_experts(const ExpertSum& op, Output out, cudaStream_t stream);

}  // namespace inphase::kernels
