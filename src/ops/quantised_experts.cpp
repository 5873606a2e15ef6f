#include "ops/quantised_experts.h"

#include "ops/gemm.h"

namespace inphase::ops {
namespace {

CopyRows with_rounded_rows(const CopyRows& x, const QuantisedWeight& weight) {
  return {weight.quantisation.round_activation(x.rows, 1), x.by_token};
}

/// Without kernels, only the experts that have copies are unpacked, one at a time.
bool unpacks_singly(const QuantisedWeight& weight) {
  return weight.packed.defined() && !(weight.packed.codes.is_cuda() &&
                                      weight.packed.plain_rows.scalar_type() == at::kBFloat16);
}

Tensor project_emulated(const TokenCopies& copies, const CopyRows& x, const QuantisedWeight& weight,
                        Numerics numerics) {
  const PackedMatrix& packed = weight.packed;
  if (!unpacks_singly(weight)) {
    return project_by_expert(copies, x, packed.defined() ? packed.unpack() : weight.rounded.values,
                             numerics);
  }
  const int64_t outputs = packed.rows() / copies.experts();
  return map_experts(copies, x, outputs, [&](int64_t expert, const Tensor& rows) {
    return project(rows, packed.unpack(expert * outputs, outputs), {}, numerics);
  });
}

}  // namespace

Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x,
                         const QuantisedWeight& weight, const LowRank& adapter, Numerics numerics) {
  const at::NoGradGuard no_grad;
  const auto adapted = [&](const Tensor& out) {
    return adapter.low.defined()
               ? project_by_factor(copies, {adapter.low}, adapter.up, numerics, out)
               : out;
  };
  if constexpr (kCudaBuilt) {
    if (!weight.quantisation.emulated) {
      return adapted(cuda::project_by_expert(copies, x, weight));
    }
    const PackedMatrix& packed = weight.packed;
    if (packed.defined() && packed.plain_rows.size(0) == 0 &&
        packed.rows() / copies.experts() % 8 == 0 &&
        cuda::streams_codes(packed, copies.count() / copies.experts(), numerics)) {
      const CopyRows rounded = with_rounded_rows(x, weight);
      return cuda::widens_by_expert(copies, packed)
                 ? adapted(cuda::widen_by_expert(copies, rounded, packed))
                 : cuda::project_by_expert(copies, rounded, packed, adapter);
    }
  }
  return adapted(project_emulated(copies, with_rounded_rows(x, weight), weight, numerics));
}

Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const QuantisedWeight& weight) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (!weight.quantisation.emulated) {
      return cuda::project_back_by_expert(copies, d_out, weight);
    }
  }
  const CopyRows rounded = with_rounded_rows(d_out, weight);
  if (!unpacks_singly(weight)) {
    return project_back_by_expert(copies, rounded, weight.for_backward());
  }
  const PackedMatrix& packed = weight.packed;
  const int64_t outputs = packed.rows() / copies.experts();
  return map_experts(copies, rounded, packed.packing.columns,
                     [&](int64_t expert, const Tensor& rows) {
                       return project_back(rows, packed.unpack(expert * outputs, outputs));
                     });
}

Tensor project_by_factor(const TokenCopies& copies, const CopyRows& x, const Tensor& factor,
                         Numerics numerics, const Tensor& addend) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (cuda::streams_factor(copies, factor, numerics)) {
      return cuda::project_by_factor(copies, x, factor, addend);
    }
  }
  const Tensor product = project_by_expert(copies, x, factor, numerics);
  return addend.defined() ? addend.add_(product) : product;
}

}  // namespace inphase::ops
