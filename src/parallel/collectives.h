#pragma once

#include "parallel/mesh.h"

// Differentiable collectives. Each takes the gradient that arrives at a rank to be that rank's part
// of a sum, so the work after a gather is split and never duplicated.
namespace inphase {

Tensor gather_rows(const RankGroup& group, const Tensor& own);
Tensor exchange_rows(const RankGroup& group, const Tensor& sent);

/// Trades the rows of several tensors alike. The backward pass needs a gradient for each.
Tensors trade_rows(const RankGroup& group, const Tensors& sent, const Trade& rows);

/// How many rows of the residual stream a rank holds. Under SP, zeros pad the last ranks' rows.
int64_t stream_rows(const Mesh& mesh, int64_t rows);

/// From the residual stream to all `rows` rows, as the input of a branch that TP splits.
Tensor enter_branch(const Mesh& mesh, const Tensor& stream, int64_t rows);

/// From each rank's part of a branch's output to their sum in the residual stream.
Tensor leave_branch(const Mesh& mesh, const Tensor& part);

/// The gradient of each rank's part, from that of the sum.
Tensor leave_branch_backward(const Mesh& mesh, const Tensor& d_stream, int64_t rows);

}  // namespace inphase
