#pragma once

#include "kernels/adamw_step.h"
#include "ops/attention.h"
#include "ops/cpu/kernels/jobs.h"
#include "ops/delta_rule.h"
#include "ops/logits.h"

// The CPU implementations of the ops. Each computes a row in float32 in a fixed order, independent
// of other rows and of threading, so one path serves both numerics modes. Between kernels, ATen
// only copies, converts, adds and multiplies element-wise, which is position-independent too.
namespace inphase::ops::cpu {

/// Whether the kernels take this tensor. Float64 is left to the references.
inline bool takes(const Tensor& x) {
  return x.is_cpu() && (x.scalar_type() == at::kFloat || x.scalar_type() == at::kBFloat16);
}

/// Whether the GEMMs below beat ATen's float32 ones on this processor. They do on AMD with AVX-512,
/// where MKL reaches about half their speed.
bool outruns_blas();

/// a * b + addend, in a's dtype. The addend may be undefined. Records no gradient.
Tensor product(const Tensor& a, const Tensor& b, const Tensor& addend);

/// Adds a * b to the float32 `sums`. Records no gradient.
void add_gemm(const Tensor& sums, const Tensor& a, const Tensor& b);

/// Over the last dimension of x [rows, width] or [rows, heads, width], in float32.
Tensor rms_norm(const Tensor& x, const Tensor& weight, NormOptions options);

/// activation(gate) * x, in float32.
Tensor gated(const Tensor& x, const Tensor& gate, Activation activation);

Tensor swiglu(const Tensor& gate_up);

/// Both are float32 scalar loops, meant for small tensors.
Tensor softplus(const Tensor& x);
Tensor sigmoid(const Tensor& x);

/// All contiguous float32.
void adamw_update(const Tensor& weights, const Tensor& mean, const Tensor& square,
                  const Tensor& grad, const kernels::AdamWStep& step);

/// SiLU of a causal depthwise conv, in float32. `past` [segments * (conv width - 1), columns] holds
/// the rows before each segment.
Tensor causal_conv(const Tensor& x, const Tensor& past, const Tensor& weight,
                   const Segments& segments);

DeltaRuleResult gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options);

/// Returns the float32 output. `inputs.state` is a cache whose `slots` are updated in place.
Tensor gated_delta_rule_in_place(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options, const Tensor& slots);

Tensor attention(const Tensor& projected, const AttentionWeights& weights,
                 const AttentionShape& shape, const Batch& batch, const AttentionCache& cache);
Tensor packed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch);

TokenScores score_tokens(const Tensor& logits, const Tensor& targets, Distribution distribution);
void replace_logits_by_gradient(const Tensor& logits, const Tensor& targets,
                                Distribution distribution, const TokenScores& scores,
                                const Tensor& d_logprobs, const Tensor& d_entropy);
SampledTokens sample_tokens(const Tensor& logits, const Tensor& uniforms,
                            Distribution distribution);

}  // namespace inphase::ops::cpu
