#pragma once

#include <functional>

#include "core/types.h"
#include "ops/numerics.h"

// MoE dispatch. A "copy" is one (token, expert) assignment. On the CUDA path, nothing here loops
// over experts or synchronises with the device, unless it says so.
namespace inphase::ops {

/// The tokens' copies, sorted by expert.
struct TokenCopies {
  /// `choices` is int64 [rows, per row]. A choice equal to `experts` means an expert on another
  /// rank: those copies sort last, and are never computed.
  TokenCopies(const Tensor& choices, int64_t experts);

  int64_t experts() const { return starts.size(0) - 1; }
  int64_t count() const { return order.size(0); }

  /// Drops the copies for other ranks, and returns each expert's count. It waits for the device.
  std::vector<int64_t> keep_own();

  Tensor starts;        // int32 [experts + 1]
  Tensor order;         // int64 [copies]: each copy's index in the flattened choices
  Tensor sources;       // int32 [copies]: each copy's token row
  Tensor places;        // int32 [rows, per row]: each choice's copy, or -1
  Tensor first_blocks;  // on a GPU only; see `kernels::ExpertLayer`
};

/// A matrix with one row for each copy or, with `by_token`, for each token.
struct CopyRows {
  Tensor rows;
  bool by_token = false;
};

// The grouped GEMMs of the experts' linear layers: forward, input gradient and weight gradient.
// `weight` is [experts * out, in]. None is differentiable.
Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const Tensor& weight,
                         Numerics numerics);
Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const Tensor& weight);
void accumulate_expert_grads(const TokenCopies& copies, const Tensor& grad, const CopyRows& d_out,
                             const CopyRows& x);

/// The reference of the first two, for any product: `multiply(expert, rows)` gives `width` columns.
/// It waits for the device.
Tensor map_experts(const TokenCopies& copies, const CopyRows& x, int64_t width,
                   const std::function<Tensor(int64_t expert, const Tensor& rows)>& multiply);

/// The MoE combine: sums each token's copies in order, on top of `addend` if that is defined.
Tensor sum_copies(const TokenCopies& copies, const Tensor& rows, const Tensor& addend);

namespace cuda {
void index_copies(TokenCopies& copies, const Tensor& choices, int64_t experts);
Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const Tensor& weight);
Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const Tensor& weight);
void accumulate_expert_grads(const TokenCopies& copies, const Tensor& grad, const CopyRows& d_out,
                             const CopyRows& x);
Tensor sum_copies(const TokenCopies& copies, const Tensor& rows, const Tensor& addend);
}  // namespace cuda

}  // namespace inphase::ops
