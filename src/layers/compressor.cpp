#include "layers/compressor.h"

#include <numeric>

#include "core/device.h"
#include "kernels/chunk.h"
#include "ops/rope.h"

namespace inphase {
namespace {

/// With overlap, a token has columns for the next block's entry, and then for its own.
int64_t token_width(const CompressorOptions& options) {
  return options.width * (options.overlaps ? 2 : 1);
}

Parameter* add_position_bias(const LayerContext& context, const std::string& name,
                             const CompressorOptions& options, bool fixed) {
  const Section section = {
      .name = name, .shape = {options.ratio, token_width(options)}, .split = Split::summed_copy()};
  ParameterSpec spec = ParameterSpec::of(section, Init::kZeros);
  spec.stays_float = true;
  spec.fixed = fixed;
  return &context.parameters.add(std::move(spec));
}

}  // namespace

Compressor::Compressor(const LayerContext& context, const std::string& name,
                       const CompressorOptions& options, Linear::Options linear)
    : options_(options),
      tokens_per_cache_row_(std::gcd<int64_t, int64_t>(options.ratio, kernels::kPageTokens)),
      input_(
          Linear::into_branch(context,
                              {{name + ".kv_proj", token_width(options), Split::summed_copy()},
                               {name + ".gate_proj", token_width(options), Split::summed_copy()}},
                              linear)),
      norm_(context, name + ".kv_norm", options.width, options.norm, linear.fixed),
      position_bias_(add_position_bias(context, name + ".position_bias", options, linear.fixed)),
      rope_frequencies_(upload(options.rope_frequencies, context.device())),
      cached_recent_(
          context.cache.add_per_slot({{pooled_tokens(), projected_width()}, context.dtype()})),
      cached_entries_(
          context.cache.add_per_token({{options.width}, context.dtype(), tokens_per_cache_row_})) {}

Compressor::Blocks Compressor::new_blocks(const Lookback& lookback) const {
  Blocks blocks;
  for (int32_t segment = 0; segment < lookback.segments(); ++segment) {
    const Range span = lookback.span(segment);
    for (int64_t last = round_up(span.begin + 1, options_.ratio) - 1; last < span.end();
         last += options_.ratio) {
      blocks.segments.push_back(segment);
      blocks.last_positions.push_back(static_cast<int32_t>(last));
      blocks.last_rows.push_back(lookback.whole().segments.boundaries[segment] + last - span.begin);
    }
  }
  return blocks;
}

/// An entry is cached with its block's last token.
Tensor Compressor::cache_rows_of(const Tensor& token_rows) const {
  return at::div(token_rows, tokens_per_cache_row_, "floor");
}

Tensor Compressor::pool(const Tensor& projected, const Tensor& windows) const {
  // Each row holds values and then gates, each of them in one or two slices.
  const int64_t slices = token_width(options_) / options_.width;
  const Tensor slice =
      at::div(at::arange(pooled_tokens(), windows.options()), options_.ratio, "floor");
  // A missing token gets no weight, but must be finite, which a cache's unwritten row need not be.
  const Tensor rows = at::where(windows < 0, windows.slice(1, -1), windows);
  const Tensor value_slices = rows.clamp_min(0) * (2 * slices) + slice;
  const Tensor taken = ops::take_rows(projected.reshape({-1, options_.width}),
                                      at::stack({value_slices, value_slices + slices}).flatten());
  const Tensors values_and_gates =
      widen(taken).view({2, -1, pooled_tokens(), options_.width}).unbind();

  const Tensor bias =
      position_bias_->tracked().unflatten(1, {slices, -1}).transpose(0, 1).flatten(0, 1);
  const Tensor logits =
      (values_and_gates[1] + bias).masked_fill((windows < 0).unsqueeze(2), -INFINITY);
  return (values_and_gates[0] * logits.softmax(1)).sum(1).to(projected.scalar_type());
}

Tensor Compressor::make_entries(const Tensor& projected, const Tensor& windows,
                                const Tensor& last_positions) const {
  const ops::RopeRotation rope(last_positions - (options_.ratio - 1), rope_frequencies_,
                               options_.rope_magnitude);
  return rope.of_last_pairs(norm_.forward(pool(projected, windows)).normed);
}

Tensor Compressor::forward(const Tensor& x, const Lookback& lookback, const Cache* cache) const {
  Tensor projected = lookback.share(input_.forward(x));
  Tensor table = at::empty({0, options_.width}, x.options());
  if (cache != nullptr) {
    projected = lookback.with_recent(projected, cache->per_slot(cached_recent_));
    table = cache->per_token(cached_entries_);
  }
  if (lookback.is_decode_step()) {
    // Every row makes an entry, and only those that end a block keep it.
    const Tensor positions = lookback.positions();
    const Tensor targets = cache_rows_of(lookback.whole().own_cache_rows())
                               .masked_fill_(positions % options_.ratio != options_.ratio - 1, -1);
    ops::write_rows(table, targets,
                    make_entries(projected, lookback.own_windows(pooled_tokens()), positions));
    return table;
  }
  const Blocks blocks = new_blocks(lookback);
  if (blocks.segments.empty()) {
    return table;
  }
  Tensor entries = make_entries(
      projected, lookback.find_windows(blocks.segments, blocks.last_positions, pooled_tokens()),
      upload(blocks.last_positions, x.device()));
  if (cache == nullptr) {
    return entries;
  }
  const Tensor token_rows = lookback.whole().cache_rows.take(upload(blocks.last_rows, x.device()));
  return table.index_copy_(0, cache_rows_of(token_rows), entries);
}

ops::Candidates Compressor::visible(const Lookback& lookback) const {
  if (lookback.is_decode_step()) {
    return {.rows = cache_rows_of(lookback.block_ends(options_.ratio)).to(at::kInt)};
  }
  const ops::Batch& whole = lookback.whole();
  const at::Device device = whole.positions.device();
  std::vector<int32_t> first_of_segment;
  std::vector<int64_t> last_keys;
  for (int64_t segment = 0; segment < lookback.segments(); ++segment) {
    first_of_segment.push_back(static_cast<int32_t>(last_keys.size()));
    for (int64_t last = options_.ratio - 1; last < whole.keys.length(segment);
         last += options_.ratio) {
      last_keys.push_back(whole.keys.boundaries[segment] + last);
    }
  }
  ops::Candidates candidates;
  for (size_t row = 0; row < lookback.host_segments().size(); ++row) {
    candidates.firsts.push_back(first_of_segment[lookback.host_segments()[row]]);
    candidates.counts.push_back(
        static_cast<int32_t>((lookback.host_positions()[row] + 1) / options_.ratio));
  }
  const Tensor token_rows = lookback.key_rows().take(upload(last_keys, device));
  const Tensor rows =
      whole.slots.defined()
          ? cache_rows_of(token_rows)
          : at::searchsorted(upload(new_blocks(lookback).last_rows, device), token_rows);
  candidates.rows = rows.to(at::kInt);
  return candidates;
}

}  // namespace inphase
