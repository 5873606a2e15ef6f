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

/// A block that takes a chunk of queries has one query head for each consumer.
struct QueryBlock {
  __device__ explicit QueryBlock(const PackedAttention& op)
      : chunk(op.query_chunks[blockIdx.x / (op.query_heads / kConsumers)]),
        first_head(blockIdx.x % (op.query_heads / kConsumers) * kConsumers),
        key_column(first_head / (op.query_heads / op.key_heads) * kWideHead) {}

  __device__ int first_row() const { return chunk.query_begin + chunk.index * kTile; }
  __device__ int rows() const { return chunk.query_count - chunk.index * kTile; }

  AttentionChunk chunk;
  int first_head;
  int key_column;
};

inline dim3 query_blocks(const PackedAttention& op) {
  return dim3(op.query_chunk_count * op.query_heads / kConsumers);
}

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
