#include "layers/attention.h"

#include "core/device.h"

namespace inphase {

Attention::Attention(const LayerContext& context, const std::string& name,
                     const AttentionOptions& options)
    : shape_(options.shape),
      input_(context, context.hidden_width,
             {{name + ".q_proj", shape_.query_columns()},
              {name + ".k_proj", shape_.key_columns()},
              {name + ".v_proj", shape_.key_columns()}},
             {.bias = options.input_bias}),
      output_(context, shape_.query_heads * shape_.width,
              {{name + ".o_proj", context.hidden_width}}, {.bias = options.output_bias}),
      rope_frequencies_(upload(options.rope_frequencies, context.parameters.options().device())) {
  if (options.query_key_norm) {
    query_norm_ = &add_norm_weight(context.parameters, name + ".q_norm", shape_.width, shape_.norm);
    key_norm_ = &add_norm_weight(context.parameters, name + ".k_norm", shape_.width, shape_.norm);
  }
  const CacheLayout::Entry heads = {{shape_.key_heads, shape_.width},
                                    context.parameters.options().dtype().toScalarType()};
  keys_ = context.cache.add_per_token(heads);
  values_ = context.cache.add_per_token(heads);
}

Tensor Attention::forward(const Tensor& x, const Tensor& residual, const ops::Batch& batch,
                          const Cache* cache) const {
  ops::AttentionWeights weights = {.rope_frequencies = rope_frequencies_};
  if (query_norm_ != nullptr) {
    weights.query_norm = query_norm_->tracked();
    weights.key_norm = key_norm_->tracked();
  }
  ops::AttentionCache stored;
  if (cache != nullptr) {
    stored = {cache->per_token(keys_), cache->per_token(values_)};
  }
  const Tensor mixed = ops::attention(input_.forward(x), weights, shape_, batch, stored);
  return output_.forward(mixed, residual);
}

bool Attention::has_decode_kernels() const {
  return ops::attention_has_kernels(shape_, rope_frequencies_.size(0));
}

}  // namespace inphase
