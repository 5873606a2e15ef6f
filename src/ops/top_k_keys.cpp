#include "ops/top_k_keys.h"

#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

constexpr int64_t kPickMultiple = 8;
constexpr int64_t kKernelTileWeights = int64_t{1} << 27;
constexpr int64_t kReferenceTileElements = int64_t{1} << 23;

/// Gathers the keys, and multiplies in float32.
class ReferenceGemms : public TopKGemms {
 public:
  ReferenceGemms(const TopKKeys& all, QueryTile tile)
      : picks_(tile(all.picks)), missing_((picks_ < 0).unsqueeze(1)) {
    const auto gather = [&](const Tensor& table, const Tensor& rows) {
      return widen(at::embedding(table, rows.clamp(0, table.size(0) - 1)));
    };
    keys_ = gather(all.first, picks_);
    if (const int64_t split = all.first.size(0); all.rows() > split) {
      keys_ = at::where((picks_ < split).unsqueeze(2), keys_, gather(all.second, picks_ - split));
    }
    keys_.masked_fill_(missing_.transpose(1, 2), 0);
  }

  Tensor score(const Tensor& vectors) const override {
    return at::bmm(widen(vectors), columns_for(vectors).transpose(1, 2));
  }

  Softmax softmax(const Tensor& scores, float scale, const Tensor& sinks) const override {
    const Tensor logits = (scores * scale).masked_fill_(missing_, -INFINITY);
    Tensor log_sums = logits.logsumexp(2);
    if (sinks.defined()) {
      log_sums = at::logaddexp(log_sums, sinks);
    }
    return {(logits - log_sums.unsqueeze(2)).exp_().masked_fill_(missing_, 0), log_sums};
  }

  Tensor restore_probabilities(const Tensor& queries, float scale,
                               const Tensor& log_sums) const override {
    return (score(queries) * scale - log_sums.unsqueeze(2)).exp_().masked_fill_(missing_, 0);
  }

  Tensor dot(const Tensor& a, const Tensor& b) const override { return (widen(a) * b).sum(2); }

  Tensor score_gradients(const Tensor& d_output, float scale, const Tensor& probabilities,
                         const Tensor& d_sums) const override {
    return (score(d_output) - d_sums.unsqueeze(2)).mul_(probabilities).mul_(scale);
  }

  void mix(const Tensor& weights, const Tensor& mixed) const override {
    mixed.copy_(at::bmm(widen(weights), columns_for(mixed)));
  }

  void spread(const WeightedVectors& a, const WeightedVectors& b,
              const Tensor& sums) const override {
    for (const auto& [weights, vectors] : {a, b}) {
      if (weights.defined()) {
        const Tensor by_pick = at::bmm(widen(weights).transpose(1, 2), widen(vectors));
        sums.narrow(1, 0, vectors.size(2))
            .index_add_(0, picks_.flatten().clamp_min(0), by_pick.flatten(0, 1));
      }
    }
  }

 private:
  Tensor columns_for(const Tensor& vectors) const { return keys_.narrow(2, 0, vectors.size(2)); }

  Tensor picks_;
  Tensor missing_;  // [queries, 1, picks]
  Tensor keys_;     // [queries, picks, width]
};

bool use_top_k_kernels(const TopKKeys& keys, int64_t value_width) {
  const bool fits =
      keys.width() % 8 == 0 && (value_width == keys.width() || value_width % 256 == 0);
  return use_kernel("sparse attention", keys.first, fits,
                    "keys whose width is a multiple of 8, and values as wide or a multiple of 256");
}

}  // namespace

TopKKeys::TopKKeys(const Tensor& first, const Tensor& second, const Tensor& picks)
    : first(first.contiguous()), second(second.defined() ? second.contiguous() : second) {
  const int64_t count = round_up(picks.size(1), kPickMultiple);
  if constexpr (kCudaBuilt) {
    if (picks.is_cuda()) {
      cuda::pad_picks(*this, picks, count);
      return;
    }
  }
  this->picks = at::constant_pad_nd(picks.to(at::kInt), {0, count - picks.size(1)}, -1);
  const Tensor ends = at::arange(kPickMultiple, count + 1, kPickMultiple, this->picks.options());
  const Tensor any = this->picks.unflatten(1, {-1, kPickMultiple}).amax(2) >= 0;
  used = (ends * any).amax(1).clamp_min_(kPickMultiple);
}

std::unique_ptr<TopKGemms> tile_gemms(const TopKKeys& keys, QueryTile tile,
                                      [[maybe_unused]] int64_t heads,
                                      [[maybe_unused]] int64_t value_width) {
  if constexpr (kCudaBuilt) {
    if (use_top_k_kernels(keys, value_width)) {
      return cuda::top_k_gemms(keys, tile, heads);
    }
  }
  return std::make_unique<ReferenceGemms>(keys, tile);
}

void for_each_tile(const TopKKeys& keys, int64_t heads, int64_t value_width,
                   const std::function<void(QueryTile, const TopKGemms&)>& work) {
  const at::NoGradGuard no_grad;
  const int64_t queries = keys.picks.size(0);
  const int64_t picks = keys.picks.size(1);
  const bool on_kernels = use_top_k_kernels(keys, value_width);
  const int64_t most = on_kernels ? kKernelTileWeights / (heads * picks)
                                  : kReferenceTileElements / (picks * (keys.width() + heads));
  const int64_t step = ceil_div(queries, ceil_div(queries, std::max<int64_t>(most, 1)));
  for (int64_t first = 0; first < queries; first += step) {
    const QueryTile tile = {first, std::min(step, queries - first)};
    work(tile, *tile_gemms(keys, tile, heads, value_width));
  }
}

}  // namespace inphase::ops
