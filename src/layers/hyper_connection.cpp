#include "layers/hyper_connection.h"

#include "ops/sinkhorn.h"

namespace inphase {
namespace {

/// The weighted sum of the streams.
Tensor collapse(const Tensor& streams, const Tensor& logits, const StreamOptions& options) {
  const Tensor weights = at::sigmoid(logits) + options.eps;
  return (streams.unflatten(1, {options.streams, -1}) * weights.unsqueeze(2)).sum(1);
}

}  // namespace

StreamLogits::StreamLogits(const LayerContext& context, const std::string& prefix,
                           const StreamOptions& options, std::vector<int64_t> parts)
    : parts_(std::move(parts)), norm_eps_(options.norm_eps) {
  const auto add = [&](const char* name, const std::vector<int64_t>& shape, Init init) {
    ParameterSpec spec = ParameterSpec::of(
        {.name = prefix + name, .shape = shape, .split = {.summed = context.mesh.layout.sp}}, init);
    spec.stays_float = true;
    return &context.parameters.add(std::move(spec));
  };
  const int64_t logits = c10::sum_integers(parts_);
  projection_ = add("fn", {logits, options.streams * context.hidden_width}, Init::kNormal);
  base_ = add("base", {logits}, Init::kZeros);
  scale_ = add("scale", {std::ssize(parts_)}, Init::kOnes);
}

Tensors StreamLogits::forward(const Tensor& streams) const {
  const Tensor mean_square =
      at::linalg_vector_norm(streams, 2, 1, /*keepdim=*/true).square() / streams.size(1);
  const Tensor all =
      at::mm(streams, projection_->tracked().t()) * at::rsqrt(mean_square + norm_eps_);
  Tensors logits = all.split_with_sizes(parts_, 1);
  const Tensors bases = base_->tracked().split_with_sizes(parts_);
  const Tensors scales = scale_->tracked().unbind();
  for (size_t part = 0; part < logits.size(); ++part) {
    logits[part] = at::addcmul(bases[part], logits[part], scales[part]);
  }
  return logits;
}

HyperConnection::HyperConnection(const LayerContext& context, const std::string& name,
                                 const StreamOptions& options, RmsNorm norm)
    : norm_(norm),
      options_(options),
      logits_(context, name + ".", options,
              {options.streams, options.streams, options.streams * options.streams}) {}

Tensor HyperConnection::forward(const Tensor& hidden, const ops::Batch& /*batch*/,
                                const Cache* /*cache*/, const RunBranch& branch) const {
  const auto dtype = hidden.scalar_type();
  const Tensor streams = widen(hidden);
  const Tensors logits = logits_.forward(streams);
  const Tensor output =
      branch(norm_.forward(collapse(streams, logits[0], options_).to(dtype)).normed);

  const Tensor spread = 2 * at::sigmoid(logits[1]);
  const Tensor mixing = ops::sinkhorn(logits[2].unflatten(1, {options_.streams, -1}),
                                      options_.sinkhorn_rounds, options_.eps);
  const Tensor mixed =
      at::bmm(mixing.transpose(1, 2), streams.unflatten(1, {options_.streams, -1}));
  return at::addcmul(mixed, spread.unsqueeze(2), output.unsqueeze(1)).flatten(1).to(dtype);
}

HyperHead::HyperHead(const LayerContext& context, const std::string& name,
                     const StreamOptions& options)
    : options_(options), logits_(context, name + ".hc_", options, {options.streams}) {}

Tensor HyperHead::forward(const Tensor& hidden) const {
  const Tensor streams = widen(hidden);
  return collapse(streams, logits_.forward(streams).front(), options_).to(hidden.scalar_type());
}

}  // namespace inphase
