#pragma once

#include "kernels/rope.h"

namespace inphase::kernels {

/// One query token of each sequence against its cached keys and values, then the output gate.
struct PagedAttention {
  AttentionHeads heads;
  Input q;
  PagedCache cache;
  const int32_t* positions;  // -1 marks a padding row, whose output is zero

  /// A sequence's pages are dealt out to this many blocks, whose results are then merged.
  int splits;
  float* partial_outputs;  // scratch [rows, query heads, splits, width]
  float* partial_scales;   // scratch [rows, query heads, splits, 2]
};

/// Enough splits to fill the card, for a table of `pages` pages a sequence.
int paged_attention_splits(const AttentionHeads& heads, int pages);

void paged_attention(const PagedAttention& op, Output output, cudaStream_t stream);

}  // namespace inphase::kernels
