#pragma once

#include "parallel/mesh.h"

// Differentiable collectives. Each treats the incoming gradient as one rank's partial sum, so the
// work after an all-gather must be split across the ranks, never duplicated.
namespace inphase {

Tensor gather_rows(const RankGroup& group, const Tensor& own);
Tensor exchange_rows(const RankGroup& group, const Tensor& sent);

/// An uneven all-to-all of each tensor, with the same splits. Backward needs a gradient for each.
Tensors all_to_all_rows(const RankGroup& group, const Tensors& sent, const AllToAllSplits& rows);

/// How many rows of the residual stream a rank holds. Under SP, zeros pad the last ranks' rows.
int64_t stream_rows(const Mesh& mesh, int64_t rows);

/// The input of a tensor-parallel branch: an all-gather of the residual stream under SP, otherwise
/// the identity.
Tensor enter_branch(const Mesh& mesh, const Tensor& stream, int64_t rows);

/// Sums the ranks' partial outputs into the residual stream: an all-reduce, or under SP a
/// reduce-scatter.
Tensor leave_branch(const Mesh& mesh, const Tensor& part);

/// The gradient of each rank's part, from that of the sum.
Tensor leave_branch_backward(const Mesh& mesh, const Tensor& d_stream, int64_t rows);

}  // namespace inphase
