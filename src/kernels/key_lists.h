#pragma once

#include "kernels/types.h"

// Lists of keys for the gathered GEMMs. In a decode step, each kernel here spares a dozen of
// ATen's.
namespace inphase::kernels {

/// Where the sequences of a decode step cache some of their tokens. A padding row gets -1.
struct CachedTokens {
  Rows<const int32_t> page_table;
  const int32_t* positions;
  int rows;

  /// If not 0, lists the last token of each of `count` blocks of this length, and -1 for a block
  /// that is not complete. Otherwise it lists the row's own token, and `count` is 1.
  int block_length;
  int count;
};

/// `cache_rows` is [rows, count].
void find_cache_rows(const CachedTokens& op, int64_t* cache_rows, cudaStream_t stream);

/// Pads each query's picks with -1, and finds `TopKKeys::used`.
struct PickPadding {
  Rows<const int32_t> picks;
  int queries;
  int count;
  int padded_count;  // a multiple of 8
  int32_t* padded;
  int32_t* used;
};

void pad_picks(const PickPadding& op, cudaStream_t stream);

}  // namespace inphase::kernels
