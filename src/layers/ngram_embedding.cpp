#include "layers/ngram_embedding.h"

#include <cmath>

namespace inphase {
namespace {

// A cached token is repeated to fill the 16 bytes that the kernels copy at least.
constexpr int64_t kTokenCopies = 4;

}  // namespace

NgramEmbedding::NgramEmbedding(const LayerContext& context, const std::string& name,
                               std::shared_ptr<NgramTable> table, ops::NormOptions norm,
                               int64_t conv_taps)
    : mesh_(&context.mesh),
      table_(std::move(table)),
      streams_(norm.groups),
      width_(context.hidden_width),
      conv_length_((conv_taps - 1) * table_->ngram_size() + 1),
      keys_and_value_(context, table_->embedding_width(),
                      {{name + ".key_proj", streams_ * width_, {.summed = mesh_->layout.sp}},
                       {name + ".value_proj", width_, {.summed = mesh_->layout.sp}}},
                      {.sensitive = true}),
      key_norm_(context, name + ".norm_key", norm),
      query_norm_(context, name + ".norm_query", norm),
      conv_norm_(context, name + ".norm_conv", norm),
      conv_(&context.parameters.add(name + ".conv1d.weight", {streams_ * width_, 1, conv_taps},
                                    Init::kFanIn, {.summed = mesh_->layout.sp})),
      cached_tokens_(context.cache.add_per_slot({{table_->ngram_size(), kTokenCopies}, at::kInt})),
      cached_conv_inputs_(
          context.cache.add_per_slot({{conv_length_, streams_ * width_}, context.dtype()})) {}

/// `Lookback::own_windows`, for the rows of the stream that SP leaves this rank.
Tensor NgramEmbedding::stream_windows(const Lookback& lookback, int64_t length) const {
  Tensor windows = lookback.own_windows(length);
  if (!mesh_->layout.sp) {
    return windows;
  }
  const int64_t rows = stream_rows(*mesh_, windows.size(0));
  return at::constant_pad_nd(windows, {0, 0, 0, rows * mesh_->tp.size() - windows.size(0)}, -1)
      .narrow(0, mesh_->tp.rank() * rows, rows);
}

Tensor NgramEmbedding::embed(const Lookback& lookback, const Cache* cache) const {
  Tensor tokens = lookback.whole().tokens;
  if (cache != nullptr) {
    const Tensor copies = tokens.unsqueeze(1).repeat({1, kTokenCopies});
    tokens = lookback.with_recent(copies, cache->per_slot(cached_tokens_)).select(1, 0);
  }
  const Tensor rows = stream_windows(lookback, table_->ngram_size());
  return table_->look_up(tokens.take(rows.clamp_min(0)).masked_fill_(rows < 0, -1),
                         lookback.is_decode_step());
}

Tensor NgramEmbedding::convolve(const Tensor& x, const Lookback& lookback,
                                const Cache* cache) const {
  Tensor inputs = x;
  if (mesh_->layout.sp) {
    inputs = gather_rows(mesh_->tp, x).narrow(0, 0, lookback.positions().size(0));
  }
  inputs = lookback.share(inputs);
  if (cache != nullptr) {
    inputs = lookback.with_recent(inputs, cache->per_slot(cached_conv_inputs_));
  }
  const Tensor rows =
      stream_windows(lookback, conv_length_).slice(1, 0, conv_length_, table_->ngram_size()).t();
  // Before a sequence's start lie zeros. One more row of them is cheaper than masking every tap,
  // except in a decode step, whose inputs are the whole cache.
  const Tensor is_missing = (rows < 0).flatten();
  const Tensor gathered =
      lookback.is_decode_step()
          ? ops::take_rows(inputs, rows.clamp_min(0).flatten())
                .masked_fill(is_missing.unsqueeze(1), 0)
          : ops::take_rows(at::cat({inputs, at::zeros({1, inputs.size(1)}, inputs.options())}),
                           rows.flatten().masked_fill(is_missing, inputs.size(0)));
  const Tensors taken = gathered.view({rows.size(0), rows.size(1), -1}).unbind();
  const Tensors taps = conv_->tracked().squeeze(1).t().contiguous().unbind();
  Tensor sum = taken[0] * taps[0];
  for (size_t tap = 1; tap < taps.size(); ++tap) {
    sum = at::addcmul(sum, taken[tap], taps[tap]);
  }
  return at::silu(sum);
}

Tensor NgramEmbedding::forward(const Tensor& hidden, const ops::Batch& batch,
                               const Cache* cache) const {
  const auto dtype = hidden.scalar_type();
  const Lookback lookback(batch, mesh_->cp);
  const Tensors parts = keys_and_value_.forward(embed(lookback, cache).to(dtype))
                            .split_with_sizes({streams_ * width_, width_}, 1);
  const auto [queries, residual] = query_norm_.forward(hidden);
  const Tensor products = key_norm_.forward(parts[0].contiguous()).normed * queries;
  const Tensor agreement =
      products.unflatten(1, {streams_, -1}).sum(2, /*keepdim=*/true, at::kFloat) /
      std::sqrt(width_);
  const Tensor gates = at::sigmoid(agreement.abs().clamp_min(1e-6).sqrt() * agreement.sign());
  const Tensor values = (gates * parts[1].unsqueeze(1)).flatten(1).to(dtype);
  const Tensor convolved = convolve(conv_norm_.forward(values).normed, lookback, cache);
  return (convolved + values + residual).to(dtype);
}

void NgramEmbedding::add_costs(BranchCosts& costs) const {
  const int64_t all = streams_ * width_;
  const int64_t holders = mesh_->layout.sp ? mesh_->tp.size() : 1;
  const int64_t taps = conv_->spec().shape.back();
  costs.kept_values += (table_->embedding_width() + (6 + taps) * all) / holders;
  costs.kept_bytes += 4 * all / holders;
  costs.gathered_values += all;
  costs.sp_gathered_values += all;
}

}  // namespace inphase
