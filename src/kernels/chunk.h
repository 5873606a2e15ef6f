#pragma once

#include <cstdint>

namespace inphase::kernels {

inline constexpr int kChunkRows = 64;

/// Up to kChunkRows consecutive rows of one segment. Chunks restart at every segment.
struct alignas(16) Chunk {
  int32_t first_row;
  int32_t segment;
  int32_t segment_begin;
  int32_t segment_end;
};

/// Tokens in one page of the KV cache.
inline constexpr int kPageTokens = 64;

}  // namespace inphase::kernels
