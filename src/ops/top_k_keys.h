#pragma once

#include <memory>

#include "core/types.h"

namespace inphase::ops {

/// Each query's selected keys ("picks"), which all of its heads share.
struct TopKKeys {
  /// `picks` is [queries, any]: row indices into `first` concatenated with `second`, or -1 for
  /// none. `second` may be undefined.
  TopKKeys(const Tensor& first, const Tensor& second, const Tensor& picks);

  int64_t width() const { return first.size(1); }
  int64_t rows() const { return first.size(0) + (second.defined() ? second.size(0) : 0); }

  Tensor first;
  Tensor second;
  Tensor picks;  // int32, padded to a multiple of 8 for each query
  Tensor used;   // int32 [queries]: all picks from this index on are -1; a positive multiple of 8
};

/// Vectors [queries, heads, width], each with weights [queries, heads, picks].
struct WeightedVectors {
  Tensor weights;
  Tensor vectors;
};

/// The GEMMs of a tile of queries with their keys; see kernels/top_k_attention.h. Vectors narrower
/// than the keys use only the keys' first columns. None is differentiable.
class TopKGemms {
 public:
  struct Softmax {
    Tensor probabilities;
    Tensor log_sums;  // float32 [queries, heads]
  };

  virtual ~TopKGemms() = default;

  /// Float32, and undefined where there is no pick.
  virtual Tensor score(const Tensor& vectors) const = 0;
  virtual Softmax softmax(const Tensor& scores, float scale, const Tensor& sinks) const = 0;
  virtual Tensor restore_probabilities(const Tensor& queries, float scale,
                                       const Tensor& log_sums) const = 0;
  virtual Tensor dot(const Tensor& a, const Tensor& b) const = 0;
  virtual Tensor score_gradients(const Tensor& d_output, float scale, const Tensor& probabilities,
                                 const Tensor& d_sums) const = 0;
  virtual void mix(const Tensor& weights, const Tensor& mixed) const = 0;

  /// Scatter-adds into the float32 `sums` [rows, width]. `b` may be undefined or narrower.
  virtual void spread(const WeightedVectors& a, const WeightedVectors& b,
                      const Tensor& sums) const = 0;
};

/// Selects the rows of a tile's queries.
struct QueryTile {
  int64_t first;
  int64_t count;

  Tensor operator()(const Tensor& all) const { return all.narrow(0, first, count); }
};

/// The kernels or the reference, for vectors of at least `value_width` columns.
std::unique_ptr<TopKGemms> tile_gemms(const TopKKeys& keys, QueryTile tile, int64_t heads,
                                      int64_t value_width);

/// Calls `work` for a few queries at a time, so that their weights take bounded memory.
/// `value_width` is that of the narrowest vectors.
void for_each_tile(const TopKKeys& keys, int64_t heads, int64_t value_width,
                   const std::function<void(QueryTile, const TopKGemms&)>& work);

namespace cuda {
void pad_picks(TopKKeys& keys, const Tensor& picks, int64_t count);
std::unique_ptr<TopKGemms> top_k_gemms(const TopKKeys& keys, QueryTile tile, int64_t heads);
}  // namespace cuda

}  // namespace inphase::ops
