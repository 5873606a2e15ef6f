// A warp takes 32 rows of the weight, or a part of their columns, and up to 32 rows of x at a time.
// Both load straight into MMA fragments, since permuting K does not change a dot product: a step
// is one piece of 16 bytes for each of the four lanes that share a row.

#include "kernels/codecs.cuh"
#include "kernels/mma.cuh"

namespace inphase::kernels {
namespace {

constexpr int kWarpOutputs = 32;
constexpr int kLaneOutputs = kWarpOutputs / 8;
constexpr int kPassCopies = 32;
constexpr int kMostParts = 8;
constexpr int kStepPieces = 4;

/// A warp's sums on their way out. The padding avoids bank conflicts.
using Staged = float[kPassCopies][kWarpOutputs + 4];

/// What one warp multiplies.
struct WarpShare {
  int first_row;  // of the weight
  int outputs;    // that many rows exist from there on; it may be 0 or less
  int part;       // of the columns
  int parts;

  __device__ int first_step(int steps, int of_part) const { return steps * of_part / parts; }
};

/// The weight is read once, so it should not push x out of the L1 cache.
__device__ inline uint4 stream_in(const uint8_t* piece) {
  uint4 words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(piece));
  return words;
}

/// Adds the products of a warp's share of a weight with `kTiles` times 8 rows of x.
template <typename Codec, int kTiles>
class Multiplier {
 public:
  using Sums = float[kTiles][kLaneOutputs / 2][4];

  __device__ Multiplier(const PackedWeight& weight, WarpShare share) {
    // Otherwise the compiler keeps every variant's addresses in registers, from pass to pass.
    asm volatile("" : "+r"(share.first_row), "+r"(share.outputs), "+r"(share.part));
    outputs_ = share.outputs;
    const int pieces = weight.columns / kPieceColumns;
    const int steps = static_cast<int>(blocks_for(pieces, kStepPieces));
    first_piece_ = share.first_step(steps, share.part) * kStepPieces;
    end_piece_ = min(share.first_step(steps, share.part + 1) * kStepPieces, pieces);
    const int first_row = share.first_row + lane_id() / 4;
    codes_ = {weight.codes.row(first_row), 8 * weight.codes.stride};
    if constexpr (kIsPacked<Codec>) {
      scales_ = weight.scales.data;
      blocks_per_piece_ = float{kPieceColumns} / static_cast<float>(weight.block_columns);
#pragma unroll
      for (int i = 0; i < kLaneOutputs; ++i) {
        scale_rows_[i] = (first_row + 8 * i) / weight.block_rows *
                         static_cast<unsigned>(weight.scales.stride / sizeof(Scale));
      }
    }
  }

  /// `xs` holds this lane's row of each tile, or null.
  __device__ void add_to(Sums& sums, const Bf16* const (&xs)[kTiles]) const {
    Step ahead[kStepsAhead];
#pragma unroll
    for (int i = 0; i < kStepsAhead; ++i) {
      ahead[i] = fetch(first_piece_ + i * kStepPieces);
    }
#pragma unroll 1
    for (int first = first_piece_; first < end_piece_; first += kStepsAhead * kStepPieces) {
#pragma unroll
      for (int i = 0; i < kStepsAhead; ++i) {
        multiply(sums, ahead[i], xs, first + i * kStepPieces);
        ahead[i] = fetch(first + (i + kStepsAhead) * kStepPieces);
      }
    }
  }

 private:
  using Scale = Codec::Scale;
  static constexpr int kChunks = 4 / Codec::kWords;  // of eight values, in a piece
  static constexpr int kPieceColumns = 8 * kChunks;
  static constexpr int kStepsAhead = kTiles < 4 ? 2 : 1;  // as the registers allow

  /// What lies past the weight's edges is zeros.
  struct Step {
    uint4 pieces[kLaneOutputs];
    Scale scales[kLaneOutputs];
  };

  __device__ Step fetch(int first_piece) const {
    const int piece = first_piece + lane_id() % 4;
    Step step = {};
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      if (piece < end_piece_ && 8 * i < outputs_) {
        step.pieces[i] = stream_in(codes_.row(i) + piece * sizeof(uint4));
        if constexpr (kIsPacked<Codec>) {
          const auto block =
              static_cast<unsigned>((static_cast<float>(piece) + 0.5F) * blocks_per_piece_);
          step.scales[i] =
              __ldg(reinterpret_cast<const Scale*>(scales_) + (scale_rows_[i] + block));
        }
      }
    }
    return step;
  }

  __device__ void multiply(Sums& sums, const Step& step, const Bf16* const (&xs)[kTiles],
                           int first_piece) const {
    const int piece = first_piece + lane_id() % 4;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Packed<8> x[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const bool exists = xs[tile] != nullptr && piece < end_piece_;
        x[tile] = Codec::to_own_order(
            exists ? load_packed(xs[tile] + piece * kPieceColumns + chunk * 8) : Packed<8>{});
      }
      const auto decode = [&](int i) {
        const uint4& own = step.pieces[i];
        const uint32_t words[4] = {own.x, own.y, own.z, own.w};
        return Codec::decode(words + chunk * Codec::kWords, step.scales[i]);
      };
#pragma unroll
      for (int half = 0; half < kLaneOutputs / 2; ++half) {
        const Packed<8> upper = decode(2 * half);
        const Packed<8> lower = decode(2 * half + 1);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t left[4] = {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1],
                                    lower.pairs[i + 1]};
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            mma_16x8x16(sums[tile][half], left, x[tile].pairs[i], x[tile].pairs[i + 1]);
          }
        }
      }
    }
  }

  int outputs_;
  int first_piece_;
  int end_piece_;
  Rows<const uint8_t> codes_;  // this lane's rows
  const uint8_t* scales_ = nullptr;
  unsigned scale_rows_[kLaneOutputs] = {};  // where those rows' scales begin
  float blocks_per_piece_ = 0;
};

template <typename Codec, int kTiles>
__device__ void stage_products(const PackedGemm& op, const WarpShare& share, int first_copy,
                               int copies, Staged& staged) {
  float sums[kTiles][kLaneOutputs / 2][4] = {};
  const Bf16* xs[kTiles];
  const auto point_at = [&](const CopyRows& x) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int own = tile * 8 + lane_id() / 4;
      const int copy = first_copy + min(own, copies - 1);
      xs[tile] = own < copies ? x.rows.row(x.sources != nullptr ? x.sources[copy] : copy) : nullptr;
    }
  };
  point_at(op.x);
  Multiplier<Codec, kTiles>(op.weight, share).add_to(sums, xs);
  if (op.low.data != nullptr) {
    point_at({op.low, nullptr});
    Multiplier<PlainCodec, kTiles>(op.up, share).add_to(sums, xs);
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneOutputs; ++i) {
      staged[tile * 8 + lane_id() % 4 * 2 + i % 2][i / 2 * 8 + lane_id() / 4] =
          sums[tile][i / 4][i % 4];
    }
  }
}

/// The warps that share some outputs add up their parts in order, and store them.
__device__ inline void store_sums(const PackedGemm& op, const WarpShare& share, const Staged* parts,
                                  int first_copy, int copies, int first_output, Output out) {
  const int column = lane_id() % 4 * 8;
#pragma unroll 1
  for (int own = share.part * 8 + lane_id() / 4; own < copies && column < share.outputs;
       own += share.parts * 8) {
    const int copy = first_copy + own;
    Floats<8> sums =
        op.addend.data != nullptr ? load(op.addend.row(copy) + first_output + column) : Floats<8>{};
#pragma unroll 2
    for (int part = 0; part < share.parts; ++part) {
      const Floats<8> terms = load(&parts[part][own][column]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i] += terms[i];
      }
    }
    store(out.row(copy) + first_output + column, sums);
  }
}

/// Asks the L2 cache for the start of a warp's share.
__device__ inline void prefetch_start(const PackedWeight& weight, const WarpShare& share,
                                      int piece_width, int lines) {
  constexpr int kStepBytes = kStepPieces * sizeof(uint4);
  const int steps = static_cast<int>(blocks_for(weight.columns, piece_width * kStepPieces));
  const int first = share.first_step(steps, share.part);
  const int end = lane_id() < share.outputs
                      ? min(share.first_step(steps, share.part + 1), first + 2 * lines)
                      : 0;
#pragma unroll 1
  for (int step = first; step < end; step += 2) {
    prefetch(weight.codes.row(share.first_row + lane_id()) + step * kStepBytes);
  }
}

/// The expert that a block of copies belongs to, or the number of experts if it is past them all.
__device__ inline int expert_of_block(const ExpertLayer& layer, int block) {
  int before = 0;
#pragma unroll 8
  for (int expert = lane_id(); expert < layer.experts; expert += kWarp) {
    before += layer.first_blocks[expert + 1] <= block ? 1 : 0;
  }
  return __reduce_add_sync(kAllLanes, before);
}

template <typename Codec>
__global__ void __launch_bounds__(kMostParts* kWarp, 2)
    packed_gemm_kernel(const __grid_constant__ PackedGemm op, int parts, Output out) {
  extern __shared__ float4 packed_gemm_storage[];
  auto* staged = reinterpret_cast<Staged*>(packed_gemm_storage);
  const ExpertLayer& layer = op.layer;
  const int block = static_cast<int>(blockIdx.y);
  const int first_output = static_cast<int>(thread_id() / kWarp) / parts * kWarpOutputs;
  WarpShare share = {first_output, layer.outputs - first_output, warp_id() % parts, parts};
  constexpr int kPieceColumns = 32 / Codec::kWords;
  int first_copy = block * kPassCopies;
  int end_copy = min(first_copy + kPassCopies, layer.copies);
  if (layer.starts == nullptr) {
    prefetch_start(op.weight, share, kPieceColumns, /*lines=*/4);
    wait_for_earlier_kernels();
  } else {
    wait_for_earlier_kernels();
    const int expert = expert_of_block(layer, block);
    if (expert == layer.experts) {
      return;
    }
    share.first_row += expert * layer.outputs;
    prefetch_start(op.weight, share, kPieceColumns, /*lines=*/1);
    first_copy = layer.starts[expert] + (block - layer.first_blocks[expert]) * kExpertBlockCopies;
    end_copy = min(first_copy + kExpertBlockCopies, layer.starts[expert + 1]);
  }
  if (op.low.data != nullptr) {
    prefetch_start(op.up, share, 8, /*lines=*/1);
  }
#pragma unroll 1
  for (; first_copy < end_copy; first_copy += kPassCopies) {
    const int copies = min(end_copy - first_copy, kPassCopies);
    if (share.outputs > 0 && copies <= 8) {
      stage_products<Codec, 1>(op, share, first_copy, copies, staged[warp_id()]);
    } else if (share.outputs > 0 && copies <= 16) {
      stage_products<Codec, 2>(op, share, first_copy, copies, staged[warp_id()]);
    } else if (share.outputs > 0) {
      stage_products<Codec, 4>(op, share, first_copy, copies, staged[warp_id()]);
    }
    __syncthreads();
    store_sums(op, share, staged + (warp_id() - share.part), first_copy, copies, first_output, out);
    __syncthreads();
  }
}

/// Into how many parts the columns are split: first to fill the GPU at all, and then to shorten the
/// last wave, as long as a warp keeps enough steps to hide its start.
int parts_for(int64_t warps, int steps) {
  const int64_t resident = int64_t{multiprocessor_count()} * 2 * kMostParts;
  int parts = 1;
  while (parts < kMostParts && ((warps * parts < resident && steps >= 4 * parts) ||
                                (warps * parts < 6 * resident && steps >= 16 * parts))) {
    parts *= 2;
  }
  return parts;
}

}  // namespace

void packed_gemm(const PackedGemm& op, Output out, cudaStream_t stream) {
  const ExpertLayer& layer = op.layer;
  const int64_t blocks_of_copies =
      layer.starts == nullptr
          ? blocks_for(layer.copies, kPassCopies)
          : layer.copies / kExpertBlockCopies + std::min(layer.experts, layer.copies);
  const int64_t groups = blocks_for(layer.outputs, kWarpOutputs);
  const int steps = op.weight.columns / (piece_columns(op.weight.encoding) * kStepPieces);
  const int parts = parts_for(groups * blocks_of_copies, steps);
  const int warps = std::max(parts, 4);
  const Grid grid = {dim3(blocks_for(groups * parts, warps), blocks_of_copies), dim3(warps * kWarp),
                     warps * sizeof(Staged)};
  with_codec(op.weight, [&]<typename Codec>(Codec /*codec*/) {
    launch(packed_gemm_kernel<Codec>, grid, stream, op, parts, out);
  });
}

}  // namespace inphase::kernels
