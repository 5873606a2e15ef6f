#pragma once

#include "kernels/types.h"

// A vision tower's RoPE. It also pads each head with zeros, to a width that attention takes.
namespace inphase::kernels {

struct PatchRope {
  const float* cos_sin;  // [rows, 2, pairs]
  int64_t rows;
  int heads;
  int pairs;          // half of a head's width, and a multiple of 4
  int padded_width;   // a multiple of 8
  float query_scale;  // makes up for the padding in attention's own scale
};

/// Queries, keys and values, each [rows, heads * padded width].
struct PaddedHeads {
  Output parts[3];
};

/// `projected` is [rows, 3 * heads * width].
void patch_rope_forward(const PatchRope& op, Input projected, PaddedHeads padded,
                        cudaStream_t stream);
void patch_rope_backward(const PatchRope& op, PaddedHeads d_padded, Output d_projected,
                         cudaStream_t stream);

}  // namespace inphase::kernels
