#include "kernels/rope.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

struct Place {
  int64_t row;
  int head;
  int column;   // within the head
  bool active;  // lanes past the end still take part in the shuffles
};

__device__ Place locate(const AttentionHeads& heads, int head_count, uint32_t block) {
  const uint32_t lanes = heads.width / 8;
  const uint32_t index = block * (kThreads / lanes) + threadIdx.x / lanes;
  const uint32_t row = index / head_count;
  return {row < heads.rows ? row : 0, static_cast<int>(index % head_count),
          static_cast<int>(threadIdx.x % lanes * 8), row < heads.rows};
}

__host__ __device__ uint32_t block_count(const AttentionHeads& heads, int head_count) {
  return blocks_for(heads.rows * head_count * (heads.width / 8), kThreads);
}

__device__ Floats<8> gain_of(const Rope& op, const Place& place) {
  return load_gain(op, place.head < op.heads.query_heads ? op.query_norm : op.key_norm,
                   place.column);
}

__device__ Floats<8> load_head(const AttentionHeads& heads, const Place& place, int offset = 0) {
  return load(heads.projected.row(place.row) + heads.first_column(place.head) + offset +
              place.column);
}

/// Without a page table, `cache.keys` takes the keys by row and the values are left where they are.
__global__ void rope_forward_kernel(Rope op, int head_count, Output q, PagedCache cache) {
  const AttentionHeads& heads = op.heads;
  const Place place = locate(heads, head_count, blockIdx.x);
  start_next_kernel();
  int64_t row = place.row;
  if (cache.page_table.data != nullptr) {
    // In a decode step these reads would otherwise follow the projection one after another.
    const int position = op.positions[row];
    row = position < 0 ? -1
                       : int64_t{cache.page_table.row(row)[position / kPageTokens]} * kPageTokens +
                             position % kPageTokens;
    prefetch(op.frequencies + (place.column & (op.pairs - 1)));
    if (op.query_norm != nullptr) {
      prefetch((place.head < heads.query_heads ? op.query_norm : op.key_norm) + place.column);
    }
  }
  wait_for_earlier_kernels();
  const Floats<8> x = load_head(heads, place);
  const Floats<8> gain = gain_of(op, place);
  const Floats<8> angles = load_angles(op, place.row, place.column);
  const Floats<8> rotated = rotate(op, normalize_head(op, x, gain), place.column, angles);
  if (!place.active) {
    return;
  }
  if (place.head < heads.query_heads) {
    store(q.row(place.row) + place.head * heads.width + place.column, rotated);
    return;
  }
  if (row < 0) {
    return;
  }
  const int key_head = place.head - heads.query_heads;
  if (key_head < heads.key_heads) {
    store(cache.keys.row(row) + key_head * heads.width + place.column, rotated);
  } else {
    store(cache.values.row(row) + (key_head - heads.key_heads) * heads.width + place.column, x);
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    rope_backward_kernel(Rope op, Input d_q, Input d_k, Input d_v, Output d_projected,
                         float* d_norms) {
  wait_for_earlier_kernels();
  const AttentionHeads& heads = op.heads;
  const int head_count = heads.query_heads + heads.key_heads;
  Floats<8> d_query_gain = {};
  Floats<8> d_key_gain = {};
  for (uint32_t block = blockIdx.x; block < block_count(heads, head_count); block += gridDim.x) {
    const Place place = locate(heads, head_count, block);
    const bool is_query = place.head < heads.query_heads;
    const int column =
        (is_query ? place.head : place.head - heads.query_heads) * heads.width + place.column;
    const Bf16* source = is_query ? d_q.row(place.row) : d_k.row(place.row);
    Floats<8> unit = op.query_norm != nullptr ? load_head(heads, place) : Floats<8>{};
    Floats<8> grad = rotate(op, place.active ? load(source + column) : Floats<8>{}, place.column,
                            load_angles(op, place.row, place.column), -1.0F);

    if (op.query_norm != nullptr) {
      const Floats<8> gain = gain_of(op, place);
      const float scale = rsqrtf(head_mean(op, dot(unit, unit)) + op.eps);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        unit[i] *= scale;
        d_query_gain[i] += is_query ? grad[i] * unit[i] : 0.0F;
        d_key_gain[i] += is_query ? 0.0F : grad[i] * unit[i];
        grad[i] *= gain[i];
      }
      const float along_x = head_mean(op, dot(grad, unit));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        grad[i] = scale * (grad[i] - unit[i] * along_x);
      }
    }

    Bf16* destination = d_projected.row(place.row) + heads.first_column(place.head) + place.column;
    if (place.active) {
      store(destination, grad);
    }
    if (place.active && !is_query) {
      store(destination + heads.key_heads * heads.width, load(d_v.row(place.row) + column));
    }
  }
  float* sums = d_norms + blockIdx.x * 2 * heads.width;
  store_column_sums<kThreads>(d_query_gain, heads.width, sums);
  store_column_sums<kThreads>(d_key_gain, heads.width, sums + heads.width);
}

__global__ void output_gate_forward_kernel(AttentionHeads heads, Input x, Output y) {
  wait_for_earlier_kernels();
  const Place place = locate(heads, heads.query_heads, blockIdx.x);
  if (!place.active) {
    return;
  }
  const int column = place.head * heads.width + place.column;
  const Floats<8> gate = load_head(heads, place, heads.width);
  Floats<8> values = load(x.row(place.row) + column);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] *= sigmoid(gate[i]);
  }
  store(y.row(place.row) + column, values);
}

__global__ void output_gate_backward_kernel(AttentionHeads heads, Input x, Input d_y, Output d_x,
                                            Output d_projected) {
  wait_for_earlier_kernels();
  const Place place = locate(heads, heads.query_heads, blockIdx.x);
  if (!place.active) {
    return;
  }
  const int column = place.head * heads.width + place.column;
  const Floats<8> gate = load_head(heads, place, heads.width);
  const Floats<8> values = load(x.row(place.row) + column);
  Floats<8> grad = load(d_y.row(place.row) + column);
  Floats<8> d_gate;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float open = sigmoid(gate[i]);
    grad[i] *= open;
    d_gate[i] = grad[i] * values[i] * (1.0F - open);
  }
  store(d_x.row(place.row) + column, grad);
  store(d_projected.row(place.row) + heads.first_column(place.head) + heads.width + place.column,
        d_gate);
}

}  // namespace

void rope_forward(const Rope& op, Output q, Output k, cudaStream_t stream) {
  const int head_count = op.heads.query_heads + op.heads.key_heads;
  launch_early(rope_forward_kernel, {block_count(op.heads, head_count), kThreads}, stream, op,
               head_count, q, PagedCache{.keys = k});
}

void rope_into_cache(const Rope& op, Output q, const PagedCache& cache, cudaStream_t stream) {
  const int head_count = op.heads.query_heads + 2 * op.heads.key_heads;
  launch(rope_forward_kernel, {block_count(op.heads, head_count), kThreads}, stream, op, head_count,
         q, cache);
}

void rope_backward(const Rope& op, Input d_q, Input d_k, Input d_v, Output d_projected,
                   float* d_norms, int parts, cudaStream_t stream) {
  launch_early(rope_backward_kernel, {dim3(parts), kThreads}, stream, op, d_q, d_k, d_v,
               d_projected, d_norms);
}

void output_gate_forward(const AttentionHeads& heads, Input x, Output y, cudaStream_t stream) {
  launch_early(output_gate_forward_kernel, {block_count(heads, heads.query_heads), kThreads},
               stream, heads, x, y);
}

void output_gate_backward(const AttentionHeads& heads, Input x, Input d_y, Output d_x,
                          Output d_projected, cudaStream_t stream) {
  launch_early(output_gate_backward_kernel, {block_count(heads, heads.query_heads), kThreads},
               stream, heads, x, d_y, d_x, d_projected);
}

}  // namespace inphase::kernels
