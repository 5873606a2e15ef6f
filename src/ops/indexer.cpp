#include "ops/indexer.h"

#include <span>

#include "core/autograd.h"
#include "core/device.h"
#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

constexpr int64_t kTileScores = int64_t{1} << 25;
constexpr int64_t kMostTileQueries = 2048;
constexpr int64_t kKernelIndexHeads = 64;

/// Where each query's candidates lie, on the device, as columns.
class Runs {
 public:
  explicit Runs(const Candidates& candidates)
      : rows_(candidates.rows),
        firsts_(upload(candidates.firsts, rows_.device()).unsqueeze(1)),
        counts_(upload(candidates.counts, rows_.device()).unsqueeze(1)) {}

  Tensor count_to(int64_t end) const { return at::arange(end, rows_.options().dtype(at::kLong)); }
  Tensor counts(QueryTile tile) const { return tile(counts_); }

  /// The rows of the candidates at `places`, for each query of a tile; -1 past its last candidate.
  Tensor rows_at(QueryTile tile, const Tensor& places) const {
    const Tensor inside = (tile(firsts_) + places).clamp_max_(rows_.size(0) - 1);
    return rows_.take(inside).to(at::kLong).masked_fill_(places >= counts(tile), -1);
  }

 private:
  Tensor rows_;
  Tensor firsts_;
  Tensor counts_;
};

/// [queries, picks], from the heads' products [queries, heads, picks].
Tensor weigh_heads(const Tensor& rectified, const Tensor& weights) {
  return at::bmm(weights.unsqueeze(1), rectified).squeeze(1);
}

bool use_index_kernel(const IndexInputs& inputs) {
  return use_kernel("indexer", inputs.keys,
                    inputs.queries.size(1) <= kKernelIndexHeads && inputs.keys.size(1) % 8 == 0,
                    "at most 64 heads whose width is a multiple of 8");
}

/// The reference for a tile's scores, with its candidates padded.
Tensor score_rows(const IndexInputs& inputs, QueryTile tile, const Tensor& rows) {
  const TopKKeys keys(inputs.keys, {}, rows);
  const Tensor scores = at::empty(keys.picks.sizes(), inputs.weights.options());
  const int64_t heads = inputs.queries.size(1);
  for_each_tile(keys, heads, keys.width(), [&](QueryTile own, const TopKGemms& products) {
    const Tensor rectified = products.score(own(tile(inputs.queries))).relu_();
    own(scores).copy_(weigh_heads(rectified, own(tile(inputs.weights))));
  });
  return scores.narrow(1, 0, rows.size(1));
}

Tensor score_candidates(const IndexInputs& inputs, const Candidates& candidates, const Runs& runs,
                        QueryTile tile, int64_t width) {
  if constexpr (kCudaBuilt) {
    if (use_index_kernel(inputs)) {
      return cuda::score_candidates(inputs, candidates, tile, width);
    }
  }
  return score_rows(inputs, tile, runs.rows_at(tile, runs.count_to(width)));
}

Tensor score_padded_candidates(const IndexInputs& inputs, const Tensor& rows) {
  if constexpr (kCudaBuilt) {
    if (use_index_kernel(inputs)) {
      return cuda::score_padded_candidates(inputs, rows);
    }
  }
  return score_rows(inputs, {0, rows.size(0)}, rows);
}

/// An indexer with few heads often scores several keys as exactly zero. Of those the earlier win,
/// so that the picks do not depend on the batch.
Tensor best_places(const Tensor& scores, const Tensor& missing, int64_t top_k) {
  scores.sub_(at::arange(scores.size(1), scores.options()), 1e-30);
  scores.masked_fill_(missing, -INFINITY);
  return std::get<1>(scores.topk(top_k, 1, /*largest=*/true, /*sorted=*/false));
}

/// Adds the loss to its sum, and returns its gradients for the queries, weights and keys.
Tensors differentiate(const IndexInputs& inputs, const IndexLoss& loss) {
  const TopKKeys keys(inputs.keys, {}, loss.picks);
  const Tensor attention =
      at::constant_pad_nd(loss.attention, {0, keys.picks.size(1) - loss.picks.size(1)});
  const Tensor d_queries = at::empty_like(inputs.queries);
  const Tensor d_weights = at::empty_like(inputs.weights);
  const Tensor d_keys = at::zeros_like(inputs.keys, inputs.weights.scalar_type());
  for_each_tile(keys, d_queries.size(1), keys.width(), [&](QueryTile own, const auto& products) {
    const Tensor missing = own(keys.picks) < 0;
    const Tensor weights = own(inputs.weights);
    const Tensor rectified =
        products.score(own(inputs.queries)).relu_().masked_fill_(missing.unsqueeze(1), 0);
    const Tensor log_student =
        weigh_heads(rectified, weights).masked_fill_(missing, -1e30).log_softmax(1);
    const Tensor teacher = own(attention) / own(attention).sum(1, true).clamp_min(1e-30);
    const Tensor divergence = (at::xlogy(teacher, teacher) - teacher * log_student).sum(1);
    loss.sum.add_((divergence * own(loss.shares)).sum());

    // A query without picks has a teacher of zeros, and so no gradient.
    const Tensor d_scores = (log_student.exp() * teacher.sum(1, true) - teacher) *
                            (own(loss.shares) * loss.coefficient).unsqueeze(1);
    own(d_weights).copy_(at::bmm(rectified, d_scores.unsqueeze(2)).squeeze(2));
    const Tensor d_products = rectified.sign_()
                                  .mul_(weights.unsqueeze(2))
                                  .mul_(d_scores.unsqueeze(1))
                                  .to(d_queries.scalar_type());
    products.mix(d_products, own(d_queries));
    products.spread({d_products, own(inputs.queries)}, {}, d_keys);
  });
  return {d_queries, d_weights, d_keys.to(inputs.keys.scalar_type())};
}

IndexInputs detached(const IndexInputs& inputs) {
  return {inputs.queries.detach().contiguous(), inputs.weights.detach().contiguous(),
          inputs.keys.detach().contiguous()};
}

/// The kernel takes a fixed number of heads, so heads of no weight make up the rest.
IndexInputs with_all_heads(const IndexInputs& inputs) {
  const int64_t lacking = kKernelIndexHeads - inputs.queries.size(1);
  if (lacking == 0 || !use_index_kernel(inputs)) {
    return inputs;
  }
  return {at::constant_pad_nd(inputs.queries, {0, 0, 0, lacking}),
          at::constant_pad_nd(inputs.weights, {0, lacking}), inputs.keys};
}

}  // namespace

Tensor Candidates::all() const {
  if (are_padded()) {
    return rows.to(at::kLong);
  }
  const Runs runs(*this);
  return runs.rows_at({0, std::ssize(counts)}, runs.count_to(most()));
}

Tensor top_k_keys(const IndexInputs& inputs, const Candidates& candidates, int64_t top_k) {
  if (candidates.most() <= top_k) {
    return candidates.all();
  }
  const IndexInputs dense = with_all_heads(detached(inputs));
  if (candidates.are_padded()) {
    const Tensor scores = score_padded_candidates(dense, candidates.rows);
    return candidates.rows.gather(1, best_places(scores, candidates.rows < 0, top_k)).to(at::kLong);
  }
  const Runs runs(candidates);
  const int64_t queries = std::ssize(candidates.counts);
  const int64_t step = std::clamp<int64_t>(kTileScores / candidates.most(), 1, kMostTileQueries);
  Tensors picks;
  for (int64_t first = 0; first < queries; first += step) {
    const QueryTile tile = {first, std::min(step, queries - first)};
    const int64_t width = std::ranges::max(std::span(candidates.counts).subspan(first, tile.count));
    Tensor places = runs.count_to(top_k);
    if (width > top_k) {
      const Tensor scores = score_candidates(dense, candidates, runs, tile, width);
      const Tensor best = best_places(scores, runs.count_to(width) >= runs.counts(tile), top_k);
      places = at::where(runs.counts(tile) > top_k, best, places);
    }
    picks.push_back(runs.rows_at(tile, places));
  }
  return at::cat(picks);
}

Tensor attach_index_loss(const Tensor& carrier, const IndexInputs& inputs, const IndexLoss& loss) {
  Tensor alias = carrier.detach();
  record_backward("IndexLoss", {inputs.queries, inputs.weights, inputs.keys, carrier}, {alias},
                  [kept = detached(inputs), loss](const Tensors& grads) {
                    Tensors gradients = differentiate(kept, loss);
                    gradients.push_back(grads[0]);
                    return gradients;
                  });
  return alias;
}

}  // namespace inphase::ops
