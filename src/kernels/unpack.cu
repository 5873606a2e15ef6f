#include "kernels/codecs.cuh"

namespace inphase::kernels {
namespace {

constexpr int kUnpackThreads = 256;
constexpr int kUnpackRows = 8;  // for each thread, whose loads are all in flight at once

/// It lets no kernel start early, because a skinny GEMM reads its weight without waiting.
template <typename Codec>
__global__ void __launch_bounds__(kUnpackThreads)
    unpack_kernel(PackedWeight weight, int rows, Output out) {
  using Scale = Codec::Scale;
  struct alignas(4 * Codec::kWords) Codes {
    uint32_t words[Codec::kWords];
  };
  wait_without_starting_next();
  const int across = weight.columns / 8;
  const int chunk = static_cast<int>(thread_id() % across);
  const int first_row = static_cast<int>(thread_id() / across) * kUnpackRows;
  const int block = chunk * 8 / weight.block_columns;
  Codes codes[kUnpackRows];
  Scale scales[kUnpackRows];
#pragma unroll
  for (int i = 0; i < kUnpackRows; ++i) {
    const int row = min(first_row + i, rows - 1);
    codes[i] = reinterpret_cast<const Codes*>(weight.codes.row(row))[chunk];
    scales[i] = reinterpret_cast<const Scale*>(weight.scales.row(row / weight.block_rows))[block];
  }
#pragma unroll
  for (int i = 0; i < kUnpackRows; ++i) {
    if (first_row + i < rows) {
      const Packed<8> values = Codec::to_plain_order(Codec::decode(codes[i].words, scales[i]));
      const uint32_t* pairs = values.pairs;
      reinterpret_cast<uint4*>(out.row(first_row + i))[chunk] = {pairs[0], pairs[1], pairs[2],
                                                                 pairs[3]};
    }
  }
  __threadfence();
}

}  // namespace

void unpack(const PackedWeight& weight, int64_t rows, Output out, cudaStream_t stream) {
  const dim3 blocks(
      blocks_for(blocks_for(rows, kUnpackRows) * (weight.columns / 8), kUnpackThreads));
  with_codec(weight, [&]<typename Codec>(Codec /*codec*/) {
    launch(unpack_kernel<Codec>, {blocks, kUnpackThreads}, stream, weight, static_cast<int>(rows),
           out);
  });
}

}  // namespace inphase::kernels
