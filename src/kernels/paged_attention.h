#pragma once

#include "kernels/rope.h"

namespace inphase::kernels {

/// Off while `tokens` is 0. Otherwise the cache is a ring of pages for each slot, and the page
/// table is not read.
struct SlidingWindow {
  int tokens;
  int ring_pages;
  const int32_t* slots;
};

/// One token of each sequence through all of attention between its projections: the norms and RoPE,
/// the entry into the KV cache, the softmax over the cache, and the output gate.
struct PagedAttention {
  Rope rope;  // a position of -1 marks a padding row, whose output is zero
  PagedCache cache;
  SlidingWindow window;
  const float* sinks;  // one for each query head, or null

  /// Rows come in runs of this many: consecutive tokens of one sequence, and then any padding.
  int draft_width;

  /// A sequence's pages are dealt out to this many blocks, whose results are then merged.
  int splits;
  float* partial_outputs;  // scratch [rows, query heads, splits, width]
  float* partial_scales;   // scratch [rows, query heads, splits, 2]
};

/// Enough splits to fill the card, for a table of `pages` pages a sequence.
int paged_attention_splits(const AttentionHeads& heads, int pages);

void paged_attention(const PagedAttention& op, Output output, cudaStream_t stream);

}  // namespace inphase::kernels
