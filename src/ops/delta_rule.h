#pragma once

#include "ops/segments.h"

namespace inphase::ops {

/// With r value heads for each key head, value head j uses key head j / r.
struct DeltaRuleInputs {
  Tensor q;      // [rows, key heads, key width]
  Tensor k;      // [rows, key heads, key width]
  Tensor v;      // [rows, value heads, value width]
  Tensor g;      // float32 [rows, value heads]: the logarithm of the decay
  Tensor beta;   // float32 [rows, value heads]
  Tensor state;  // float32 [segments, value heads, value width, key width]; undefined means zero
};

struct DeltaRuleOptions {
  float scale = 1.0F;     // multiplies q
  bool normalize = true;  // L2-normalise q and k first
  bool final_state = false;
};

struct DeltaRuleResult {
  Tensor output;  // like v
  Tensor state;   // after each segment, if asked for
};

/// The gated delta rule, differentiable in every input. With S the transposed state, each token
/// does
///   S <- exp(g) S;   S <- S + beta k (v - S'k)';   output = S'q.
DeltaRuleResult gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options);

namespace reference {
DeltaRuleResult gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options);
}  // namespace reference

namespace cuda {
DeltaRuleResult gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options);
}  // namespace cuda

}  // namespace inphase::ops
