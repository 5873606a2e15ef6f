#include "kernels/common.cuh"
#include "kernels/patch_rope.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kPairs = 4;  // of each thread

/// A thread's pairs. Beyond the head's last pair, it has twice as many columns of the padding.
struct Place {
  __device__ explicit Place(const PatchRope& op) {
    const int head_threads = op.padded_width / (2 * kPairs);
    const int64_t piece = int64_t{block_from_the_end()} * kThreads + threadIdx.x;
    row = piece / (op.heads * head_threads);
    const auto in_row = static_cast<int>(piece - row * op.heads * head_threads);
    head = in_row / head_threads;
    pair = in_row % head_threads * kPairs;
  }

  __device__ int projected_head(const PatchRope& op, int part) const {
    return (part * op.heads + head) * 2 * op.pairs;
  }

  int64_t row;
  int head;
  int pair;
};

/// From one head to another. Values, the third part, are only copied. `direction` is -1 for the
/// backward pass.
__device__ void rotate_part(const PatchRope& op, const Place& place, int part, const Bf16* from,
                            Bf16* to, float direction) {
  Floats<kPairs> low = load<kPairs>(from + place.pair);
  Floats<kPairs> high = load<kPairs>(from + op.pairs + place.pair);
  if (part < 2) {
    const float* angles = op.cos_sin + 2 * place.row * op.pairs + place.pair;
    const Floats<kPairs> cosines = load<kPairs>(angles);
    const Floats<kPairs> sines = load<kPairs>(angles + op.pairs);
    const float scale = part == 0 ? op.query_scale : 1.0F;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float first = low[i];
      low[i] = scale * (first * cosines[i] - direction * high[i] * sines[i]);
      high[i] = scale * (high[i] * cosines[i] + direction * first * sines[i]);
    }
  }
  store(to + place.pair, low);
  store(to + op.pairs + place.pair, high);
}

__global__ void patch_rope_forward_kernel(PatchRope op, Input projected, PaddedHeads padded) {
  const Place place(op);
  wait_for_earlier_kernels();
  if (place.row >= op.rows) {
    return;
  }
#pragma unroll
  for (int part = 0; part < 3; ++part) {
    Bf16* head = padded.parts[part].row(place.row) + place.head * op.padded_width;
    if (place.pair < op.pairs) {
      rotate_part(op, place, part, projected.row(place.row) + place.projected_head(op, part), head,
                  1.0F);
    } else {
      store(head + 2 * place.pair, Floats<2 * kPairs>{});
    }
  }
}

__global__ void patch_rope_backward_kernel(PatchRope op, PaddedHeads d_padded, Output d_projected) {
  const Place place(op);
  wait_for_earlier_kernels();
  if (place.row >= op.rows || place.pair >= op.pairs) {
    return;
  }
#pragma unroll
  for (int part = 0; part < 3; ++part) {
    rotate_part(op, place, part, d_padded.parts[part].row(place.row) + place.head * op.padded_width,
                d_projected.row(place.row) + place.projected_head(op, part), -1.0F);
  }
}

dim3 blocks(const PatchRope& op) {
  return dim3(blocks_for(op.rows * op.heads * op.padded_width / (2 * kPairs), kThreads));
}

}  // namespace

void patch_rope_forward(const PatchRope& op, Input projected, PaddedHeads padded,
                        cudaStream_t stream) {
  launch(patch_rope_forward_kernel, {blocks(op), kThreads}, stream, op, projected, padded);
}

void patch_rope_backward(const PatchRope& op, PaddedHeads d_padded, Output d_projected,
                         cudaStream_t stream) {
  launch(patch_rope_backward_kernel, {blocks(op), kThreads}, stream, op, d_padded, d_projected);
}

}  // namespace inphase::kernels
