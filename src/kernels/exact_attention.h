#pragma once

#include "kernels/packed_attention.h"
#include "kernels/rope.h"

// Attention that gives a query the same bits in a packed batch and in a decode step, and the same
// as `wide_attention_forward`. Heads have width 64, 128 or 256.
namespace inphase::kernels {

void exact_attention(const PackedAttention& op, cudaStream_t stream);

/// One query token of each sequence against its cached keys and values, without the output gate.
struct CachedAttention {
  AttentionHeads heads;
  Input q;
  PagedCache cache;
  const int32_t* positions;  // -1 marks a padding row, whose output is zero
  Output output;
};

void exact_attention(const CachedAttention& op, cudaStream_t stream);

}  // namespace inphase::kernels
