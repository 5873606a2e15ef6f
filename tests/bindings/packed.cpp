// `inphase._testing`: products with packed weights, and with experts in FP8.

#include "ops/quantised_experts.h"
#include "rl/policy.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

ops::PackedMatrix packed_matrix(const std::string& encoding, const Tensor& codes,
                                const Tensor& scales, std::pair<int64_t, int64_t> block,
                                const Tensor& plain_rows) {
  using ops::Encoding;
  const Encoding kind = encoding == "fp8"   ? Encoding::kFp8
                        : encoding == "fp4" ? Encoding::kFp4
                                            : Encoding::kInt4;
  const ops::Packing packing = {kind,        codes.size(0), plain_rows.size(1),
                                block.first, block.second,  scales.scalar_type()};
  ops::PackedMatrix matrix(packing, codes.size(0) + plain_rows.size(0), plain_rows.options());
  matrix.codes.narrow(1, 0, codes.size(1)).copy_(codes);
  matrix.scales.narrow(1, 0, scales.size(1)).copy_(scales);
  matrix.plain_rows.copy_(plain_rows);
  matrix.inspect_scales();
  return matrix;
}

/// For each token the sum of its experts' outputs. `adapter` is the stacked A and B.
Tensor packed_experts(const ops::PackedMatrix& weight, const Tensor& x, const Tensor& choices,
                      int64_t experts, const std::optional<std::pair<Tensor, Tensor>>& adapter) {
  const ops::TokenCopies copies(choices, experts);
  const auto fast = ops::Numerics::kFast;
  ops::LowRank factors;
  if (adapter) {
    factors = {ops::project_by_factor(copies, {x, true}, adapter->first, fast), adapter->second};
  }
  return ops::sum_copies(
      copies, ops::project_by_expert(copies, {x, true}, {.packed = weight}, factors, fast), {});
}

/// For each token the sum of its experts' outputs, and the gradient of x.
Tensors fp8_experts(const Tensor& x, const Tensor& choices, int64_t experts, const Tensor& weight,
                    const Tensor& d_sums, bool emulated) {
  const ops::TokenCopies copies(choices, experts);
  ops::QuantisedWeight quantised = {
      {.format = ops::Quantisation::Format::kFp8, .emulated = emulated}, weight};
  quantised.refresh();
  const Tensor out = ops::project_by_expert(copies, {x, true}, quantised, {}, ops::Numerics::kFast);
  const Tensor d_x = ops::project_back_by_expert(copies, {d_sums, true}, quantised);
  return {ops::sum_copies(copies, out, {}), ops::sum_copies(copies, d_x, {})};
}

/// The memory that the blocks' matrices take, without an adapter's.
size_t block_bytes(const Policy& policy) {
  std::map<const void*, size_t> bytes;
  for (const Block& block : policy.model->blocks()) {
    for (const Parameter* parameter : block.unit()) {
      const auto& [format, exact, rounded, packed] = parameter->quantised();
      for (const Tensor& held : {parameter->owned().value, exact, rounded.values, rounded.scales,
                                 packed.codes, packed.scales, packed.plain_rows}) {
        if (held.defined() && parameter->spec().is_matrix() && !parameter->spec().of_adapter) {
          bytes[held.storage().data()] = held.storage().nbytes();
        }
      }
    }
  }
  size_t sum = 0;
  for (const auto& [address, size] : bytes) {
    sum += size;
  }
  return sum;
}

}  // namespace

void bind_packed_testing(py::module_& testing) {
  py::class_<ops::PackedMatrix>(testing, "PackedMatrix")
      .def(py::init(&packed_matrix))
      .def_readonly("has_short_scales", &ops::PackedMatrix::has_short_scales)
      .def("unpack", [](const ops::PackedMatrix& self) { return self.unpack(); })
      .def(
          "project",
          [](const ops::PackedMatrix& self, const Tensor& x,
             const std::optional<Tensor>& residual) {
            return ops::project(x, self, residual.value_or(Tensor()), ops::Numerics::kFast);
          },
          "x"_a, "residual"_a = py::none())
      .def("project_by_expert", packed_experts, "x"_a, "choices"_a, "experts"_a,
           "adapter"_a = py::none());
  testing.def("fp8_experts", fp8_experts, WithoutGil());
  testing.def("block_bytes", block_bytes);
}

}  // namespace inphase::bindings
