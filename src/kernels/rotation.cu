#include "kernels/rope.cuh"
#include "kernels/rotation.h"

// A thread takes 8 columns of one head.
namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

__global__ void rotate_heads_kernel(Rotation op, Output y) {
  const int lanes = op.width / 8;
  const int64_t row = thread_id() / (op.heads * lanes);
  const int within = static_cast<int>(thread_id() - row * op.heads * lanes);
  const int column = within % lanes * 8;
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  const Bf16* head = op.x.row(row) + within / lanes * op.head_stride;
  Floats<8> x = load(head + column);
  const auto turn = [&](float own, float partner, int pair, float sign) {
    float sine;
    float cosine;
    sine_and_cosine(__fmul_rn(static_cast<float>(op.positions[row]), op.frequencies[pair]), &sine,
                    &cosine);
    return op.magnitude * (own * cosine + sign * op.direction * partner * sine);
  };
  if (const int first = column - (op.width - 2 * op.pairs); op.interleaved && first >= 0) {
    const Floats<8> before = x;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] = turn(before[i], before[i ^ 1], (first + i) / 2, i % 2 == 0 ? -1.0F : 1.0F);
    }
  } else if (!op.interleaved && column < 2 * op.pairs) {
    const bool is_low = column < op.pairs;
    const Floats<8> partner = load(head + column + (is_low ? op.pairs : -op.pairs));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] = turn(x[i], partner[i], column % op.pairs + i, is_low ? -1.0F : 1.0F);
    }
  }
  store(y.row(row) + within * 8, x);
}

}  // namespace

void rotate_heads(const Rotation& op, Output y, cudaStream_t stream) {
  const dim3 blocks(blocks_for(op.rows * op.heads * (op.width / 8), kThreads));
  launch(rotate_heads_kernel, {blocks, kThreads}, stream, op, y);
}

}  // namespace inphase::kernels
