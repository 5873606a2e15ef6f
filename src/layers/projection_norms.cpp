#include "layers/projection_norms.h"

namespace inphase {

ProjectionNorms::ProjectionNorms(const LayerContext& context, const std::string& name,
                                 const ops::AttentionShape& whole, const Split& keys)
    : tp_(context.mesh.tp),
      options_(whole.norm),
      query_weight_(&add_norm_weight(context.parameters, name + ".q_norm", whole.query_columns(),
                                     options_, Split::of_rows(tp_, {whole.query_columns()}))),
      key_weight_(&add_norm_weight(context.parameters, name + ".k_norm", whole.key_columns(),
                                   options_, keys)) {}

Tensor ProjectionNorms::forward(const Tensor& projected) const {
  const Tensors weights = {query_weight_->tracked(), key_weight_->tracked()};
  Tensors parts =
      projected.split_with_sizes({weights[0].size(0), weights[1].size(0), weights[1].size(0)}, 1);
  if (tp_.size() == 1) {
    for (const size_t part : {0, 1}) {
      parts[part] = ops::rms_norm(parts[part], weights[part], options_).normed;
    }
    return at::cat(parts, 1);
  }
  // All ranks have equally many columns, and a key head has equally many copies as any other.
  const Tensors wide = {widen(parts[0]), widen(parts[1])};
  const Tensor own = at::stack({wide[0].square().mean(1), wide[1].square().mean(1)}, 1);
  const Tensor means = gather_rows(tp_, own).unflatten(0, {tp_.size(), -1}).mean(0);
  const Tensors scales = at::rsqrt(means + options_.eps).split(1, 1);
  for (const size_t part : {0, 1}) {
    parts[part] = (wide[part] * scales[part] * (weights[part] + options_.weight_offset))
                      .to(projected.scalar_type());
  }
  return at::cat(parts, 1);
}

void ProjectionNorms::add_costs(BranchCosts& costs) const {
  const int64_t queries = query_weight_->spec().shape.front();
  const int64_t keys = key_weight_->spec().shape.front();
  if (tp_.size() == 1) {
    costs.kept_values += queries + 2 * keys;
  } else {
    costs.kept_bytes += 8 * (queries + keys);
    costs.tp_gathered_bytes += 8;
  }
}

}  // namespace inphase
