// A query's softmax runs over all its keys at once, from the sequence's first. Keys in its future
// get a weight of exactly zero, so the other queries of its block change none of its bits.

#include "ops/cpu/kernels/multiply.h"

namespace inphase::ops::cpu {
namespace {

Matrix as_matrix(View view) {
  return {view.data, view.row_stride};
}

/// The queries of a block that share a key head, as one matrix with a row for each token and head.
class Queries {
 public:
  Queries(const Attention& job, const QueryBlock& block, int64_t key_head)
      : count(block.rows * job.group),
        key_count(block.past + block.rows),
        keys(corner(job.keys, block.first_key, key_head * job.width)),
        values(corner(job.values, block.first_key, key_head * job.width)),
        job_(job),
        block_(block),
        key_head_(key_head) {}

  /// Scratch space for each query: one head's width, or one score for every key.
  View heads_in(Scratch& scratch) const { return {scratch.floats(count * job_.width), job_.width}; }
  View scores_in(Scratch& scratch) const {
    const int64_t stride = parts_of(key_count, kLanes) * kLanes;
    return {scratch.floats(count * stride), stride};
  }

  View gather(View all, Scratch& scratch) const {
    const View own = heads_in(scratch);
    for (int64_t query = 0; query < count; ++query) {
      std::memcpy(own.at(query), find(all, query), job_.width * sizeof(float));
    }
    return own;
  }

  void scatter(View own, View all) const {
    for (int64_t query = 0; query < count; ++query) {
      std::memcpy(find(all, query), own.at(query), job_.width * sizeof(float));
    }
  }

  /// [queries, keys]: the dot products of `heads` with the keys or values in `others`.
  View compare(View heads, const Matrix& others, Scratch& scratch) const {
    const View scores = scores_in(scratch);
    multiply({as_matrix(heads), transposed(others), scores, {}, count, key_count, job_.width});
    return scores;
  }

  /// Writes weights * others to the queries' rows of `all`.
  void mix(View weights, const Matrix& others, View all, Scratch& scratch) const {
    const View mixed = heads_in(scratch);
    multiply({as_matrix(weights), others, mixed, {}, count, job_.width, key_count});
    scatter(mixed, all);
  }

  /// Adds weights' * heads to the keys' rows of `all`.
  void spread(View weights, View heads, View all) const {
    const View sums = {all.at(block_.first_key, key_head_), all.row_stride};
    multiply({transposed(as_matrix(weights)), as_matrix(heads), sums, sums, key_count, job_.width,
              count});
  }

  /// The softmax of the scaled scores of `heads`.
  View attend(View heads, Scratch& scratch) const {
    const View weights = compare(heads, keys, scratch);
    for (int64_t query = 0; query < count; ++query) {
      float* row = weights.at(query);
      const int64_t visible = block_.past + query / job_.group + 1;
      const int64_t hidden = job_.window > 0 && visible > job_.window ? visible - job_.window : 0;
      const float sink =
          job_.sinks != nullptr ? job_.sinks[head_of(query)] / job_.scale : -kInfinity;
      const float highest = maximum(row + hidden, visible - hidden);
      const float top = sink > highest ? sink : highest;
      Vec sum = {};
      for_columns(hidden, visible, [&](Columns at) {
        const Vec weight = exponential((at.read(row, -kInfinity) - top) * job_.scale);
        at.write(row, weight);
        sum += weight;
      });
      const float sunk =
          job_.sinks != nullptr ? exponential(splat((sink - top) * job_.scale))[0] : 0;
      const float share = 1 / (sum_lanes(sum) + sunk);
      for_columns(0, hidden, [&](Columns at) { at.write(row, Vec{}); });
      for_columns(hidden, visible, [&](Columns at) { at.write(row, at.read(row) * share); });
      for_columns(visible, key_count, [&](Columns at) { at.write(row, Vec{}); });
    }
    return weights;
  }

  float* find(View all, int64_t query) const {
    return all.at(block_.first_row + query / job_.group, head_of(query));
  }

  const int64_t count;
  const int64_t key_count;
  const Matrix keys;
  const Matrix values;

 private:
  int64_t head_of(int64_t query) const { return key_head_ * job_.group + query % job_.group; }

  const Attention& job_;
  const QueryBlock& block_;
  int64_t key_head_;
};

/// Turns the gradient of one query's weights into that of its unscaled scores. Returns that of its
/// sink, whose weight is what the keys leave.
float softmax_back(const float* weights, float* gradient, int64_t keys, float scale) {
  const float mean = dot(weights, gradient, keys);
  Vec sum = {};
  for_columns(0, keys, [&](Columns at) {
    sum += at.read(weights);
    at.write(gradient, at.read(weights) * (at.read(gradient) - mean) * scale);
  });
  return (sum_lanes(sum) - 1) * mean;
}

}  // namespace

template <Isa>
void Attention::run(Tasks& tasks) const {
  Scratch head_scratch;
  Scratch weight_scratch;
  for (int64_t task = 0; tasks.take(task);) {
    const Queries queries(*this, blocks[task / key_heads], task % key_heads);
    const View weights = queries.attend(queries.gather(q, head_scratch), weight_scratch);
    queries.mix(weights, queries.values, out, head_scratch);
  }
}

template <Isa>
void AttentionBackward::run(Tasks& tasks) const {
  Scratch head_scratch;
  Scratch pull_scratch;
  Scratch weight_scratch;
  Scratch score_scratch;
  for (int64_t task = 0; tasks.take(task);) {
    const int64_t segment = task / forward.key_heads;
    for (int64_t block = first_blocks[segment]; block < first_blocks[segment + 1]; ++block) {
      const Queries queries(forward, forward.blocks[block], task % forward.key_heads);
      const View heads = queries.gather(forward.q, head_scratch);
      const View pulls = queries.gather(d_out, pull_scratch);
      const View weights = queries.attend(heads, weight_scratch);
      const View d_scores = queries.compare(pulls, queries.values, score_scratch);
      for (int64_t query = 0; query < queries.count; ++query) {
        const float d_sink =
            softmax_back(weights.at(query), d_scores.at(query), queries.key_count, forward.scale);
        if (forward.sinks != nullptr) {
          *queries.find(d_sinks, query) = d_sink;
        }
      }
      queries.spread(weights, pulls, d_values);
      queries.spread(d_scores, heads, d_keys);
      queries.mix(d_scores, queries.keys, d_q, head_scratch);
    }
  }
}

template void Attention::run<kIsa>(Tasks&) const;
template void AttentionBackward::run<kIsa>(Tasks&) const;

}  // namespace inphase::ops::cpu
