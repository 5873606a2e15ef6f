// The kernels of small decode steps, for `inphase._testing`.

#include "ops/skinny_gemm.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;
using OptionalTensor = std::optional<Tensor>;

/// A norm's weight less one, and the weight of a SwiGLU GEMM that follows the norm.
using NextBranch = std::optional<std::pair<Tensor, Tensor>>;

/// The result of `first`, or with `next`, that of the next branch's GEMM after a split norm.
template <typename First>
Tensor up_to(const NextBranch& next, First first) {
  if (!next) {
    return first(nullptr);
  }
  ops::SplitNorm norm = {next->first, {.eps = 1e-6F, .weight_offset = 1}};
  first(&norm);
  return ops::cuda::skinny_gemm(norm.weighted, {next->second},
                                {.swiglu = true, .finished_norm = &norm});
}

using Weight = std::variant<Tensor, ops::PackedMatrix>;

ops::QuantisedWeight quantise(const Weight& weight, bool fp8 = false) {
  using Format = ops::Quantisation::Format;
  const ops::Quantisation quantisation = {.format = fp8 ? Format::kFp8 : Format::kNone,
                                          .emulated = false};
  if (const auto* packed = std::get_if<ops::PackedMatrix>(&weight)) {
    return {.quantisation = quantisation, .packed = *packed};
  }
  ops::QuantisedWeight quantised = {quantisation, std::get<Tensor>(weight)};
  quantised.refresh();
  return quantised;
}

[[maybe_unused]] Tensor skinny_gemm(const Tensor& x, const Weight& weight,
                                    const OptionalTensor& residual, bool swiglu, bool wide,
                                    bool fp8,
                                    const std::optional<std::pair<Tensor, Tensor>>& adapter,
                                    const NextBranch& next, const OptionalTensor& gate) {
  const ops::QuantisedWeight quantised = quantise(weight, fp8);
  return up_to(next, [&](ops::SplitNorm* norm) {
    const auto [low, up] = adapter.value_or(std::pair<Tensor, Tensor>());
    const ops::cuda::SkinnyOptions options = {
        residual.value_or(Tensor()), swiglu, wide, gate.value_or(Tensor()), nullptr, norm, low, up};
    return quantised.packed.defined() ? ops::cuda::skinny_gemm(x, quantised.packed, options)
                                      : ops::cuda::skinny_gemm(x, quantised.rounded, options);
  });
}

[[maybe_unused]] Tensors route_top_k(const Tensor& logits, int64_t per_token, bool normalise,
                                     double scale, const OptionalTensor& selection_bias) {
  const auto [choices, weights] = ops::cuda::route_top_k(logits, per_token, normalise, scale,
                                                         selection_bias.value_or(Tensor()));
  return {choices, weights};
}

/// The weights are [experts * out, in].
[[maybe_unused]] Tensor skinny_experts(const Tensor& x, const Tensor& choices,
                                       const Tensor& weights, const Weight& gate_up,
                                       const Weight& down, int64_t count,
                                       const OptionalTensor& residual, const OptionalTensor& shared,
                                       const OptionalTensor& shared_gate, const NextBranch& next,
                                       bool fp8) {
  const ops::cuda::SkinnyExperts experts(x, {choices, weights},
                                         {quantise(gate_up, fp8), quantise(down, fp8), count});
  return up_to(next, [&](ops::SplitNorm* norm) {
    return experts.finish(residual.value_or(Tensor()), shared.value_or(Tensor()),
                          shared_gate.value_or(Tensor()), norm);
  });
}

}  // namespace

void bind_skinny_testing([[maybe_unused]] py::module_& testing) {
  if constexpr (kCudaBuilt) {
    testing.def("skinny_gemm", skinny_gemm, "x"_a, "weight"_a, "residual"_a = py::none(),
                "swiglu"_a = false, "wide"_a = false, "fp8"_a = false, "adapter"_a = py::none(),
                "next"_a = py::none(), "gate"_a = py::none(), WithoutGil());
    testing.def("route_top_k", route_top_k, WithoutGil());
    testing.def("skinny_experts", skinny_experts, "x"_a, "choices"_a, "weights"_a, "gate_up"_a,
                "down"_a, "count"_a, "residual"_a = py::none(), "shared"_a = py::none(),
                "shared_gate"_a = py::none(), "next"_a = py::none(), "fp8"_a = false, WithoutGil());
  }
}

}  // namespace inphase::bindings
