#pragma once

#include "kernels/hopper_attention.cuh"
#include "kernels/wide_attention.h"

// What the forward and backward kernels of wide attention share.
namespace inphase::kernels {

inline constexpr int kQuarters = kWideHead / kTile;

inline constexpr float kScoreScale = 0.0625F;  // one over the root of the width
inline constexpr float kScoreScaleLog2 = kScoreScale * kLog2E;

/// 64 rows of one head.
using HeadPanels = Panel[kQuarters];
using HeadTiles = Tile[kQuarters];

/// A block's consumers share their keys. They take two query heads of one chunk or, with
/// `kOneHead`, two adjacent chunks of one head. The second of those may lie past the segment's end.
template <bool kOneHead>
struct QueryBlock {
  static constexpr int kHeads = kOneHead ? 1 : kConsumers;

  __device__ explicit QueryBlock(const PackedAttention& op)
      : chunk(op.query_chunks[blockIdx.x / (op.query_heads / kHeads)]),
        first_head(blockIdx.x % (op.query_heads / kHeads) * kHeads),
        key_column(first_head / (op.query_heads / op.key_heads) * kWideHead) {}

  static dim3 grid(const PackedAttention& op) {
    return dim3(op.query_chunk_count * op.query_heads / kHeads);
  }

  __device__ int head(int consumer) const { return first_head + (kOneHead ? 0 : consumer); }
  __device__ int index(int consumer) const { return chunk.index + (kOneHead ? consumer : 0); }
  __device__ int first_row(int consumer) const {
    return chunk.query_begin + index(consumer) * kTile;
  }
  __device__ int rows(int consumer) const { return chunk.query_count - index(consumer) * kTile; }

  __device__ int key_chunks(int consumer) const {
    AttentionChunk own = chunk;
    own.index = index(consumer);
    return kOneHead && rows(consumer) <= 0 ? 0 : own.visible_key_chunks();
  }
  __device__ int key_chunks() const { return max(key_chunks(0), key_chunks(1)); }

  __device__ int64_t first_pair(int consumer) const {
    return chunk.first_pair + (kOneHead && consumer > 0 ? key_chunks(0) : 0);
  }

  AttentionChunk chunk;
  int first_head;
  int key_column;
};

#ifdef INPHASE_HOPPER_CODE

/// The left operand of every GEMM in a warpgroup's loop. Reading both operands from shared memory
/// would saturate its bandwidth, so as much of this one as fits is held in registers.
class ResidentHead {
 public:
  __device__ explicit ResidentHead(const HeadPanels& panels)
      : panels_(panels), held_{load_operand(panels[0]), load_operand(panels[1])} {}

  /// This times `other` transposed.
  __device__ Tile times(const HeadPanels& other) const {
    Tile product;
    HopperMma::set(product, held_[0], Transposed{other[0]});
    HopperMma::add(product, held_[1], Transposed{other[1]});
    HopperMma::add(product, panels_[2], Transposed{other[2]});
    HopperMma::add(product, panels_[3], Transposed{other[3]});
    HopperMma::wait(product);
    return product;
  }

 private:
  const HeadPanels& panels_;
  Operand held_[2];
};

#endif

}  // namespace inphase::kernels
