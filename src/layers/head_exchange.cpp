#include "layers/head_exchange.h"

#include <numeric>

#include "core/device.h"
#include "parallel/collectives.h"

namespace inphase {

HeadExchange::HeadExchange(const RankGroup& cp, const ops::AttentionShape& whole, at::Device device)
    : cp_(cp.named("cp_attention")),
      shape_(whole),
      mixed_columns_(whole.query_heads * whole.width) {
  if (cp.size() == 1) {
    return;
  }
  const int64_t heads = ceil_div(whole.query_heads, cp.size());
  const int64_t group = whole.query_heads / whole.key_heads;
  const int64_t own_group = std::gcd(heads, group);  // runs of this many never span two key heads
  shape_.query_heads = heads;
  shape_.key_heads = heads / own_group;

  const int64_t per_query = whole.gated ? 2 : 1;
  const int64_t first_key = whole.query_heads * per_query;
  std::vector<int64_t> slices;
  for (int64_t rank = 0; rank < cp.size(); ++rank) {
    const auto head = [&](int64_t own) {
      return std::min(rank * heads + own, whole.query_heads - 1);
    };
    for (int64_t slice = 0; slice < heads * per_query; ++slice) {
      slices.push_back(head(slice / per_query) * per_query + slice % per_query);
    }
    for (const int64_t first : {first_key, first_key + whole.key_heads}) {
      for (int64_t own = 0; own < heads; own += own_group) {
        slices.push_back(first + head(own) / group);
      }
    }
  }
  slices_ = upload(slices, device);
  own_heads_ = at::arange(cp.rank() * heads, (cp.rank() + 1) * heads, slices_.options())
                   .clamp_max(whole.query_heads - 1);
}

Tensor HeadExchange::own_heads(const Tensor& values) const {
  return values.index_select(0, own_heads_);
}

Tensor HeadExchange::to_heads(const Tensor& projected) const {
  const Tensor chosen = projected.unflatten(1, {-1, shape_.width}).index_select(1, slices_);
  const Tensor by_rank = chosen.view({projected.size(0), ranks(), -1}).transpose(0, 1);
  return exchange_rows(cp_, by_rank.flatten(0, 1));
}

Tensor HeadExchange::to_rows(const Tensor& mixed) const {
  const Tensor by_rank = exchange_rows(cp_, mixed).unflatten(0, {ranks(), -1});
  return by_rank.transpose(0, 1).flatten(1).narrow(1, 0, mixed_columns_).contiguous();
}

}  // namespace inphase
