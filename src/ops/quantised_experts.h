#pragma once

#include "ops/experts.h"
#include "ops/quantised.h"

// The experts' grouped GEMMs for a weight in any format, and with an adapter.
namespace inphase::ops {

/// The factors of LoRA's second GEMM. They are undefined without an adapter.
struct LowRank {
  Tensor low;  // [copies, rank]
  Tensor up;   // [experts * out, rank]
};

Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x,
                         const QuantisedWeight& weight, const LowRank& adapter, Numerics numerics);
Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const QuantisedWeight& weight);

/// `project_by_expert` for one of LoRA's thin factors. It may overwrite `addend`.
Tensor project_by_factor(const TokenCopies& copies, const CopyRows& x, const Tensor& factor,
                         Numerics numerics, const Tensor& addend = {});

namespace cuda {
bool streams_factor(const TokenCopies& copies, const Tensor& factor, Numerics numerics);
Tensor project_by_factor(const TokenCopies& copies, const CopyRows& x, const Tensor& factor,
                         const Tensor& addend);
Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const PackedMatrix& weight,
                         const LowRank& adapter);

/// On Hopper, for experts with more copies than a warp multiplies quickly.
bool widens_by_expert(const TokenCopies& copies, const PackedMatrix& weight);
Tensor widen_by_expert(const TokenCopies& copies, const CopyRows& x, const PackedMatrix& weight);

/// On FP8 tensor cores.
Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x,
                         const QuantisedWeight& weight);
Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const QuantisedWeight& weight);
}  // namespace cuda

}  // namespace inphase::ops
