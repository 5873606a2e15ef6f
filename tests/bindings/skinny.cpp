// The kernels of small decode steps, for `inphase._testing`.

#include "ops/skinny_gemm.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;
using OptionalTensor = std::optional<Tensor>;

[[maybe_unused]] Tensor skinny_gemm(const Tensor& x, const Tensor& weight,
                                    const OptionalTensor& residual, bool swiglu, bool wide,
                                    bool fp8,
                                    const std::optional<std::pair<Tensor, Tensor>>& adapter) {
  using Format = ops::Quantisation::Format;
  ops::QuantisedWeight quantised = {
      {.format = fp8 ? Format::kFp8 : Format::kNone, .emulated = false}, weight};
  quantised.refresh();
  const auto [low, up] = adapter.value_or(std::pair<Tensor, Tensor>());
  return ops::cuda::skinny_gemm(x, quantised.rounded,
                                {residual.value_or(Tensor()), swiglu, wide, low, up});
}

[[maybe_unused]] Tensors route_top_k(const Tensor& logits, int64_t per_token, bool normalise,
                                     double scale) {
  const auto [choices, weights] = ops::cuda::route_top_k(logits, per_token, normalise, scale);
  return {choices, weights};
}

/// The weights are [experts, out, in].
[[maybe_unused]] Tensor skinny_experts(const Tensor& x, const Tensor& choices,
                                       const Tensor& weights, const Tensor& gate_up,
                                       const Tensor& down, const OptionalTensor& residual,
                                       const OptionalTensor& shared,
                                       const OptionalTensor& shared_gate) {
  const ops::cuda::SkinnyExperts experts(x, {choices, weights},
                                         {gate_up.flatten(0, 1), down.flatten(0, 1), down.size(0)});
  return experts.finish(residual.value_or(Tensor()), shared.value_or(Tensor()),
                        shared_gate.value_or(Tensor()));
}

}  // namespace

void bind_skinny_testing([[maybe_unused]] py::module_& testing) {
  if constexpr (kCudaBuilt) {
    testing.def("skinny_gemm", skinny_gemm, "x"_a, "weight"_a, "residual"_a = py::none(),
                "swiglu"_a = false, "wide"_a = false, "fp8"_a = false, "adapter"_a = py::none(),
                WithoutGil());
    testing.def("route_top_k", route_top_k, WithoutGil());
    testing.def("skinny_experts", skinny_experts, WithoutGil());
  }
}

}  // namespace inphase::bindings
