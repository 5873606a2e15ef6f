#include "kernels/gathered_gemm.cuh"
#include "kernels/top_k_attention.h"

namespace inphase::kernels {
namespace {

__device__ int pick_of(const TopKKeys& keys, int query, int place) {
  return __ldg(keys.picks + int64_t{query} * keys.per_query + place);
}

/// A pick of -1 maps to the first table's first row.
__device__ const Bf16* key_of(const TopKKeys& keys, int pick) {
  const bool in_first = pick < keys.first_rows;
  const Input table = {in_first ? keys.first.data : keys.second.data, keys.first.stride};
  return table.row(in_first ? max(pick, 0) : pick - keys.first_rows);
}

/// A patch of one query's GEMM.
struct QueryPatch : Extent {
  int query;
  int first_row;
  int first_column;
};

/// Numbers the patches of the queries' GEMMs, each of which has at most this size.
struct QueryGrid {
  int rows;
  int columns;

  __host__ __device__ int down() const { return blocks_for(rows, kPatchRows); }
  __host__ __device__ int across() const { return blocks_for(columns, kStripColumns); }
  int64_t patches(int queries) const { return int64_t{queries} * down() * across(); }
  __device__ int query(int index) const { return index / across() / down(); }

  __device__ QueryPatch patch(int index, Extent whole) const {
    const int row = index / across() % down() * kPatchRows;
    const int column = index % across() * kStripColumns;
    const Extent extent = {min(whole.rows - row, kPatchRows),
                           min(whole.columns - column, kStripColumns),
                           column < whole.columns ? whole.terms : 0};
    return {extent, query(index), row, column};
  }
};

__device__ int vector_of(const TopKKeys& keys, const QueryPatch& patch, int row) {
  return patch.query * keys.heads + patch.first_row + row;
}

/// A query's vectors times its keys. `Store` is the epilogue, applied to one vector's dot products.
template <typename Store>
struct Products {
  static constexpr Major kLeft = Major::kOuter;
  static constexpr Major kRight = Major::kOuter;
  using Patch = QueryPatch;

  __host__ __device__ QueryGrid grid() const { return {keys.heads, keys.per_query}; }

  __device__ Patch patch(int index) const {
    return grid().patch(index, {keys.heads, keys.used[grid().query(index)], width});
  }
  __device__ int left_source(const Patch& patch, int i) const { return vector_of(keys, patch, i); }
  __device__ const Bf16* left_row(const Patch& /*patch*/, int vector) const {
    return vectors.row(vector);
  }
  __device__ int right_source(const Patch& patch, int i) const {
    return pick_of(keys, patch.query, patch.first_column + i);
  }
  __device__ const Bf16* right_row(const Patch& /*patch*/, int pick) const {
    return key_of(keys, pick);
  }
  __device__ void finish(const Patch& patch, int row, int half, const Strip& sums) const {
    const int64_t vector = vector_of(keys, patch, min(row, patch.rows - 1));
    const int32_t* picks = keys.picks + int64_t{patch.query} * keys.per_query + patch.first_column;
    store({vector, vector * keys.per_query + patch.first_column, picks, row < patch.rows, half,
           patch.columns},
          sums);
  }

  TopKKeys keys;
  Input vectors;
  int width;
  Store store;
};

/// The part of a vector's weights that lies in a patch.
struct WeightRow {
  int64_t vector;
  int64_t offset;
  const int32_t* picks;
  bool is_real;
  int half;
  int columns;

  template <typename T>
  __device__ T* in(T* weights) const {
    return is_real ? weights + offset : nullptr;
  }

  /// The column of value i's pair, kept inside the row.
  __device__ int pair_column(int i) const { return min(Strip::column(i - i % 2), columns - 2); }
};

struct StoreScores {
  __device__ void operator()(const WeightRow& row, const Strip& sums) const {
    store_strip_row(row.in(scores), row.half, row.columns, sums);
  }

  float* scores;
};

struct StoreProbabilities {
  __device__ void operator()(const WeightRow& row, const Strip& sums) const {
    const float log_sum = log_sums[row.vector];
    store_strip_row(row.in(probabilities), row.half, row.columns, [&](int i) {
      const int2 picks = __ldg(reinterpret_cast<const int2*>(row.picks + row.pair_column(i)));
      return (i % 2 == 0 ? picks.x : picks.y) < 0 ? 0.0F : exp_fast(sums[i] * scale - log_sum);
    });
  }

  float scale;
  const float* log_sums;
  Bf16* probabilities;
};

struct StoreScoreGradients {
  __device__ void operator()(const WeightRow& row, const Strip& sums) const {
    const float d_sum = d_sums[row.vector];
    const Bf16* own = probabilities + row.offset;
    store_strip_row(row.in(d_scores), row.half, row.columns, [&](int i) {
      const uint32_t pair = __ldg(reinterpret_cast<const uint32_t*>(own + row.pair_column(i)));
      return (i % 2 == 0 ? low_of(pair) : high_of(pair)) * (sums[i] - d_sum) * scale;
    });
  }

  float scale;
  const Bf16* probabilities;
  const float* d_sums;
  Bf16* d_scores;
};

struct WeightedSums {
  static constexpr Major kLeft = Major::kOuter;
  static constexpr Major kRight = Major::kInner;
  using Patch = QueryPatch;

  __host__ __device__ QueryGrid grid() const { return {keys.heads, width}; }

  __device__ Patch patch(int index) const {
    return grid().patch(index, {keys.heads, width, keys.used[grid().query(index)]});
  }
  __device__ int left_source(const Patch& patch, int i) const { return vector_of(keys, patch, i); }
  __device__ const Bf16* left_row(const Patch& /*patch*/, int vector) const {
    return weights + int64_t{vector} * keys.per_query;
  }
  __device__ int right_source(const Patch& patch, int i) const {
    return pick_of(keys, patch.query, i);
  }
  __device__ const Bf16* right_row(const Patch& patch, int pick) const {
    const Bf16* key = key_of(keys, pick) + patch.first_column;
    return pick < 0 ? zero_row() : key;
  }
  __device__ void finish(const Patch& patch, int row, int half, const Strip& sums) const {
    Bf16* out = mixed.row(vector_of(keys, patch, row)) + patch.first_column;
    store_strip_row(row < patch.rows ? out : nullptr, half, patch.columns,
                    [&](int i) { return sums[i]; });
  }

  TopKKeys keys;
  const Bf16* weights;
  int width;
  Output mixed;
};

/// Scatter-adds to the picked keys' rows. K runs over a's heads, and then b's.
struct Spreads {
  static constexpr Major kLeft = Major::kInner;
  static constexpr Major kRight = Major::kInner;
  using Patch = QueryPatch;

  __host__ __device__ QueryGrid grid() const { return {keys.per_query, a.width}; }

  __device__ Patch patch(int index) const {
    Patch patch = grid().patch(index, {keys.used[grid().query(index)], a.width, keys.heads});
    patch.terms *= b.weights != nullptr && patch.first_column < b.width ? 2 : 1;
    return patch;
  }
  __device__ int64_t vector(const Patch& patch, int term) const {
    return patch.query * keys.heads + (term < keys.heads ? term : term - keys.heads);
  }
  __device__ int left_source(const Patch& /*patch*/, int term) const { return term; }
  __device__ const Bf16* left_row(const Patch& patch, int term) const {
    return (term < keys.heads ? a.weights : b.weights) + vector(patch, term) * keys.per_query +
           patch.first_row;
  }
  __device__ int right_source(const Patch& /*patch*/, int term) const { return term; }
  __device__ const Bf16* right_row(const Patch& patch, int term) const {
    const Input vectors = term < keys.heads ? a.vectors : b.vectors;
    return vectors.row(vector(patch, term)) + patch.first_column;
  }
  __device__ void finish(const Patch& patch, int row, int half, const Strip& products) const {
    const int pick = row < patch.rows ? pick_of(keys, patch.query, patch.first_row + row) : -1;
    float* out = sums + int64_t{pick} * a.width + patch.first_column;
    add_strip_row(pick >= 0 ? out : nullptr, half, patch.columns, products);
  }

  TopKKeys keys;
  WeightedVectors a;
  WeightedVectors b;
  float* sums;
};

template <typename Problem>
void multiply(const Problem& problem, cudaStream_t stream) {
  multiply_gathered(problem, problem.grid().patches(problem.keys.queries), stream);
}

constexpr int kVectorWarps = 8;

/// A warp for each vector. Its second pass finds the scores in the cache.
__global__ void softmax_kernel(TopKKeys keys, const float* scores, float scale, const float* sinks,
                               Bf16* probabilities, float* log_sums) {
  const int64_t vector = int64_t{block_from_the_end()} * kVectorWarps + warp_id();
  wait_for_earlier_kernels();
  if (vector >= int64_t{keys.queries} * keys.heads) {
    return;
  }
  const int query = static_cast<int>(vector / keys.heads);
  const int used = keys.used[query];
  const auto logits_at = [&](int place) {
    Floats<4> x = load<4>(scores + vector * keys.per_query + place);
    const int4 four =
        *reinterpret_cast<const int4*>(keys.picks + int64_t{query} * keys.per_query + place);
    const int picks[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = picks[i] < 0 ? -INFINITY : x[i] * scale;
    }
    return x;
  };

  constexpr float kFloor = -1e30F;  // finite, so that differences are never NaN
  const bool has_sink = sinks != nullptr && lane_id() == 0;
  float peak = has_sink ? sinks[vector % keys.heads] : kFloor;
  float sum = has_sink ? 1 : 0;
#pragma unroll 4
  for (int place = lane_id() * 4; place < used; place += kWarp * 4) {
    const Floats<4> x = logits_at(place);
    const float higher = fmaxf(peak, greatest(x));
    sum *= exp_fast(peak - higher);
    peak = higher;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum += exp_fast(x[i] - peak);
    }
  }
  const float top = warp_reduce<Max>(peak);
  const float log_sum = top + logf(warp_reduce(sum * exp_fast(peak - top)));
  if (lane_id() == 0) {
    log_sums[vector] = log_sum;
  }

#pragma unroll 4
  for (int place = lane_id() * 4; place < keys.per_query; place += kWarp * 4) {
    Floats<4> x = {};
    if (place < used) {
      x = logits_at(place);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = x[i] == -INFINITY ? 0.0F : exp_fast(x[i] - log_sum);  // also with no pick at all
      }
    }
    store(probabilities + vector * keys.per_query + place, x);
  }
}

__global__ void dot_kernel(int64_t vectors, Input a, Input b, int width, float* dots) {
  const int64_t vector = int64_t{blockIdx.x} * kVectorWarps + warp_id();
  wait_for_earlier_kernels();
  if (vector >= vectors) {
    return;
  }
  float sum = 0;
#pragma unroll 2
  for (int column = lane_id() * 8; column < width; column += kWarp * 8) {
    sum += dot(load(a.row(vector) + column), load(b.row(vector) + column));
  }
  sum = warp_reduce(sum);
  if (lane_id() == 0) {
    dots[vector] = sum;
  }
}

Grid warp_for_each_vector(const TopKKeys& keys) {
  return {dim3(blocks_for(int64_t{keys.queries} * keys.heads, kVectorWarps)), kVectorWarps * kWarp};
}

}  // namespace

void dot_vectors(const TopKKeys& keys, Input a, Input b, int width, float* dots,
                 cudaStream_t stream) {
  launch(dot_kernel, warp_for_each_vector(keys), stream, int64_t{keys.queries} * keys.heads, a, b,
         width, dots);
}

void score_picks(const TopKKeys& keys, Input vectors, int width, float* scores,
                 cudaStream_t stream) {
  multiply(Products<StoreScores>{keys, vectors, width, {scores}}, stream);
}

void softmax_of_picks(const TopKKeys& keys, const float* scores, float scale, const float* sinks,
                      Bf16* probabilities, float* log_sums, cudaStream_t stream) {
  launch(softmax_kernel, warp_for_each_vector(keys), stream, keys, scores, scale, sinks,
         probabilities, log_sums);
}

void restore_probabilities(const TopKKeys& keys, Input queries, int width, float scale,
                           const float* log_sums, Bf16* probabilities, cudaStream_t stream) {
  multiply(Products<StoreProbabilities>{keys, queries, width, {scale, log_sums, probabilities}},
           stream);
}

void score_gradients(const TopKKeys& keys, Input d_output, int width, float scale,
                     const Bf16* probabilities, const float* d_sums, Bf16* d_scores,
                     cudaStream_t stream) {
  const StoreScoreGradients store = {scale, probabilities, d_sums, d_scores};
  multiply(Products<StoreScoreGradients>{keys, d_output, width, store}, stream);
}

void mix_picks(const TopKKeys& keys, const Bf16* weights, int width, Output mixed,
               cudaStream_t stream) {
  multiply(WeightedSums{keys, weights, width, mixed}, stream);
}

void spread_to_picks(const TopKKeys& keys, WeightedVectors a, WeightedVectors b, float* sums,
                     cudaStream_t stream) {
  multiply(Spreads{keys, a, b, sums}, stream);
}

}  // namespace inphase::kernels
