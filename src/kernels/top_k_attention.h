#pragma once

#include "kernels/types.h"

// The steps of sparse attention, in which each query has its own selected keys ("picks"), shared by
// all heads. A key's first columns are also its value. Widths and `per_query` are multiples of 8.
namespace inphase::kernels {

struct TopKKeys {
  Input first;  // two tables with one stride, indexed as if concatenated
  Input second;
  int first_rows;
  const int32_t* picks;  // [queries, per_query]: rows of the tables, or -1
  const int32_t* used;   // [queries]: all picks from here on are -1; a positive multiple of 8
  int queries;
  int per_query;
  int heads;
};

// A vector is a row of [queries * heads, width]. A weight is an element of a dense
// [queries * heads, per_query], and is undefined past `used`.

/// The products of the vectors with the keys' first `width` columns.
void score_picks(const TopKKeys& keys, Input vectors, int width, float* scores,
                 cudaStream_t stream);

/// The softmax of `scale` times the scores, which is zero past `used`. Each head's attention sink,
/// unless `sinks` is null, adds only to the denominator.
void softmax_of_picks(const TopKKeys& keys, const float* scores, float scale, const float* sinks,
                      Bf16* probabilities, float* log_sums, cudaStream_t stream);

/// Recomputes the probabilities from the queries and the saved log-sum-exps.
void restore_probabilities(const TopKKeys& keys, Input queries, int width, float scale,
                           const float* log_sums, Bf16* probabilities, cudaStream_t stream);

/// The dot product of each vector of `a` with the matching one of `b`.
void dot_vectors(const TopKKeys& keys, Input a, Input b, int width, float* dots,
                 cudaStream_t stream);

/// The gradient of the scores. `d_sums` holds each vector's dot product of dO and O.
void score_gradients(const TopKKeys& keys, Input d_output, int width, float scale,
                     const Bf16* probabilities, const float* d_sums, Bf16* d_scores,
                     cudaStream_t stream);

/// Each vector of `mixed` is the weighted sum of its keys' first `width` columns.
void mix_picks(const TopKKeys& keys, const Bf16* weights, int width, Output mixed,
               cudaStream_t stream);

/// Vectors with their weights. Null weights stand for none.
struct WeightedVectors {
  const Bf16* weights;
  Input vectors;
  int width;
};

/// Adds the weighted vectors to their keys' rows of `sums`, which is as wide as `a`, in no fixed
/// order. `b` is as wide as `a`, or a multiple of 256 that is less.
void spread_to_picks(const TopKKeys& keys, WeightedVectors a, WeightedVectors b, float* sums,
                     cudaStream_t stream);

}  // namespace inphase::kernels
