#pragma once

#include "kernels/types.h"

// ops/logits.h defines what these compute. Every vector is float32 [rows] unless it says otherwise.
namespace inphase::kernels {

struct Logits {
  Output values;
  int64_t rows;
  int vocabulary;  // a multiple of 8
  float inverse_temperature;
  const float* cutoffs;  // the least logit that is kept; null keeps all
};

/// Ignores `logits.cutoffs`. top_k is 0 and top_p is 1 when they are off.
void find_cutoffs(const Logits& logits, int top_k, float top_p, float* cutoffs,
                  cudaStream_t stream);

struct Scores {
  const int32_t* targets;
  float* logprobs;
  float* entropy;
  float* log_sum_kept;
  float* log_sum_all;
};

void score_tokens(const Logits& logits, const Scores& scores, cudaStream_t stream);

void score_and_write_logit_grads(const Logits& logits, const Scores& scores, float* factors,
                                 cudaStream_t stream);

/// `d_entropy` may be null.
void replace_logits_by_gradient(const Logits& logits, const Scores& scores, const float* d_logprobs,
                                const float* d_entropy, cudaStream_t stream);

inline constexpr int kSamplingTile = 4096;

struct Draws {
  const float* uniforms;  // null takes the likeliest token
  float* tile_sums;       // scratch [rows, tiles of kSamplingTile logits, 2]
  int32_t* tokens;
  float* logprobs;
};

void sample_tokens(const Logits& logits, const Draws& draws, cudaStream_t stream);

}  // namespace inphase::kernels
