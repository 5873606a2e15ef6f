#include "layers/compressor.h"

#include "core/device.h"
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
      input_(
          Linear::into_branch(context,
                              {{name + ".kv_proj", token_width(options), Split::summed_copy()},
                               {name + ".gate_proj", token_width(options), Split::summed_copy()}},
                              linear)),
      norm_(context, name + ".kv_norm", options.width, options.norm, linear.fixed),
      position_bias_(add_position_bias(context, name + ".position_bias", options, linear.fixed)),
      rope_frequencies_(upload(options.rope_frequencies, context.device())),
      table_(context, {options.ratio, pooled_tokens(), projected_width(), options.width}) {}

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
  return table_.update(input_.forward(x), lookback, cache,
                       std::bind_front(&Compressor::make_entries, this));
}

}  // namespace inphase
