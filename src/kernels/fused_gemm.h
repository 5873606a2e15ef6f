#pragma once

#include "kernels/types.h"

// Hopper-only GEMMs with a fused element-wise epilogue, which saves a pass over the result.
namespace inphase::kernels {

/// The operands of x * weight'.
struct Factors {
  Input x;
  Input weight;
  int64_t rows;  // at least 1
  int inputs;    // a multiple of 8, as is the next
  int outputs;
};

inline constexpr int kGatedColumns = 128;

/// The weight stacks the gate's rows on the up projection's, each a multiple of kGatedColumns.
/// `gate_up` gets the GEMM's result, unless it is null, and `result` its SwiGLU.
void swiglu_gemm(const Factors& op, Output gate_up, Output result, cudaStream_t stream);

/// x * weight, with a weight of [inputs, outputs], is the gradient of the SwiGLU of `gate_up`.
/// It is rounded to bfloat16, as the result of a separate GEMM would be.
void swiglu_backward_gemm(const Factors& op, Input gate_up, Output d_gate_up, cudaStream_t stream);

inline constexpr int kLogitGradColumns = 256;

/// The GEMM fused with `score_and_write_logit_grads`, without top-k or top-p. Vectors are [rows].
struct LogitGradGemm {
  Factors factors;
  float inverse_temperature;
  const int32_t* targets;

  float* levels;         // each target's logit, roughly; it may be overwritten
  int32_t* again;        // a flag, initially 0, that requests a second pass
  float* target_logits;  // scratch
  float* partial_sums;   // scratch [runs of kLogitGradColumns outputs, rows, 4]

  Output logit_grads;
  float* grad_factors;
  float* logprobs;
  float* entropy;
};

void logit_grad_gemm(const LogitGradGemm& op, cudaStream_t stream);

}  // namespace inphase::kernels
