#include "layers/expert_lora.h"

namespace inphase {

ExpertLora::ExpertLora(Parameter& down, Parameter& up, const LayerContext& context)
    : down_(&down),
      up_(&up),
      rank_(context.lora.rank),
      scale_(context.lora.alpha / static_cast<double>(rank_)),
      numerics_(context.numerics) {}

std::optional<ExpertLora> ExpertLora::declare(const LayerContext& context,
                                              const ParameterSpec& base) {
  const Section& whole = base.sections.front();
  if (!context.lora.adapts(whole.name)) {
    return std::nullopt;
  }
  const int64_t outputs = whole.shape.front() / whole.stacked;
  const auto factor = [&](std::string_view suffix, int64_t rows, int64_t columns, Init init) {
    const Range own = whole.split.ranges.front();
    const Section section = {
        .name = c10::str(whole.name, suffix),
        .shape = {whole.stacked * rows, columns},
        .split = {.ranges = {{own.begin / outputs * rows, own.size / outputs * rows}}},
        .stacked = whole.stacked};
    ParameterSpec spec = ParameterSpec::of(section, init);
    spec.of_adapter = spec.of_experts = true;
    return spec;
  };
  const int64_t rank = context.lora.rank;
  ParameterSpec up = factor(kLoraUp, outputs, rank, Init::kZeros);
  up.shape.back() = round_up(rank, kLoraRankMultiple);
  Parameter& down =
      context.parameters.add(factor(kLoraDown, rank, whole.shape.back(), Init::kFanIn));
  return ExpertLora(down, context.parameters.add(std::move(up)), context);
}

Tensor ExpertLora::padded_down() const {
  const Tensor& down = down_->value();
  if (padded_rank() == rank_) {
    return down;
  }
  return at::constant_pad_nd(down.unflatten(0, {-1, rank_}), {0, 0, 0, padded_rank() - rank_})
      .flatten(0, 1);
}

ops::LowRank ExpertLora::reduce(const ops::TokenCopies& copies, const ops::CopyRows& x) const {
  return {scaled(ops::project_by_factor(copies, x, padded_down(), numerics_)), up_->value()};
}

void ExpertLora::backward(const ops::TokenCopies& copies, const ops::CopyRows& x, const Tensor& low,
                          const ops::CopyRows& d_out, const Tensor& d_x) const {
  ops::accumulate_expert_grads(copies, up_->grad(), d_out, {low});
  const Tensor d_low = scaled(ops::project_back_by_expert(copies, d_out, up_->value()));
  const Tensor down = padded_down();
  if (padded_rank() == rank_) {
    ops::accumulate_expert_grads(copies, down_->grad(), {d_low}, x);
  } else {
    const Tensor padded = at::zeros_like(down, at::kFloat);
    ops::accumulate_expert_grads(copies, padded, {d_low}, x);
    down_->grad()
        .unflatten(0, {-1, rank_})
        .add_(padded.unflatten(0, {-1, padded_rank()}).narrow(1, 0, rank_));
  }
  d_x.add_(ops::project_back_by_expert(copies, {d_low}, down));
}

}  // namespace inphase
