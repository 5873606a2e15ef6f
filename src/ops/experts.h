#pragma once

#include "core/types.h"
#include "ops/numerics.h"

// A copy is one token on its way to one expert. On a GPU's kernels nothing here loops over the
// experts or waits for the device, unless it says so.
namespace inphase::ops {

/// The tokens' copies, sorted by expert.
struct TokenCopies {
  /// `choices` is int64 [rows, per row]. One of `experts` stands for an expert on another rank:
  /// those copies come last, and are never computed.
  TokenCopies(const Tensor& choices, int64_t experts);

  int64_t experts() const { return starts.size(0) - 1; }
  int64_t count() const { return order.size(0); }

  /// Waits for the device, and leaves out the copies for other ranks. Returns each expert's count.
  std::vector<int64_t> keep_own();

  Tensor starts;        // int32 [experts + 1]
  Tensor order;         // int64 [copies]: each one's place among the choices
  Tensor sources;       // int32 [copies]: each one's row
  Tensor places;        // int32 [rows, per row]: each choice's copy, or -1
  Tensor first_blocks;  // on a GPU: as `kernels::ExpertLayer` has them
};

/// A matrix with a row for each copy, or else one for each token, which its copies share.
struct CopyRows {
  Tensor rows;
  bool by_token = false;
};

// The three GEMMs of all experts' linear layers, whose `weight` is [experts * out, in]. None
// records a gradient.
Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const Tensor& weight,
                         Numerics numerics);
Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const Tensor& weight);
void accumulate_expert_grads(const TokenCopies& copies, const Tensor& grad, const CopyRows& d_out,
                             const CopyRows& x);

/// For each token, its copies' rows added up in order, on top of `addend` if that is defined.
Tensor sum_copies(const TokenCopies& copies, const Tensor& rows, const Tensor& addend);

namespace cuda {
void index_copies(TokenCopies& copies, const Tensor& choices, const Tensor& sorted,
                  int64_t experts);
Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const Tensor& weight);
Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const Tensor& weight);
void accumulate_expert_grads(const TokenCopies& copies, const Tensor& grad, const CopyRows& d_out,
                             const CopyRows& x);
Tensor sum_copies(const TokenCopies& copies, const Tensor& rows, const Tensor& addend);
}  // namespace cuda

}  // namespace inphase::ops
