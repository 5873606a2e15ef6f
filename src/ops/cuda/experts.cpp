#include "ops/experts.h"

#include "ops/cuda/expert_views.h"

namespace inphase::ops::cuda {

void index_copies(TokenCopies& copies, const Tensor& choices, int64_t experts) {
  Tensor sorted;
  if (const int64_t count = choices.numel(); count <= kernels::kMostCopiesSortedAtOnce) {
    const Tensor dense = choices.to(at::kLong).contiguous();
    sorted = empty(dense, {count}, at::kShort);
    copies.order = empty(dense, {count});
    kernels::sort_copies(pointer<int64_t>(dense), narrow_int(count), pointer<int16_t>(sorted),
                         pointer<int64_t>(copies.order), stream());
  } else {
    std::tie(sorted, copies.order) =
        choices.flatten().to(at::kShort).sort(/*stable=*/true, 0, false);
  }
  copies.starts = empty(choices, {experts + 1}, at::kInt);
  copies.first_blocks = at::empty_like(copies.starts);
  copies.sources = empty(choices, {copies.count()}, at::kInt);
  copies.places = empty(choices, choices.sizes(), at::kInt);
  const kernels::CopyIndex op = {
      .sorted = pointer<int16_t>(sorted),
      .order = pointer<int64_t>(copies.order),
      .copies = narrow_int(copies.count()),
      .per_row = narrow_int(choices.size(1)),
      .experts = narrow_int(experts),
      .starts = pointer<int32_t>(copies.starts),
      .first_blocks = pointer<int32_t>(copies.first_blocks),
      .sources = pointer<int32_t>(copies.sources),
      .places = pointer<int32_t>(copies.places),
  };
  kernels::index_copies(op, stream());
}

Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const Tensor& weight) {
  const kernels::ExpertLayer layer = layer_of(copies, weight);
  Tensor out = empty(x.rows, {layer.copies, layer.outputs});
  kernels::project_by_expert(layer, rows_of(copies, x), input(weight), output(out), stream());
  return out;
}

Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const Tensor& weight) {
  const kernels::ExpertLayer layer = layer_of(copies, weight);
  Tensor d_x = empty(d_out.rows, {layer.copies, layer.inputs});
  kernels::project_back_by_expert(layer, rows_of(copies, d_out), input(weight), output(d_x),
                                  stream());
  return d_x;
}

void accumulate_expert_grads(const TokenCopies& copies, const Tensor& grad, const CopyRows& d_out,
                             const CopyRows& x) {
  kernels::accumulate_expert_grads(layer_of(copies, grad), rows_of(copies, d_out),
                                   rows_of(copies, x), pointer(grad), stream());
}

Tensor sum_copies(const TokenCopies& copies, const Tensor& rows, const Tensor& addend) {
  Tensor sums = empty(rows, {copies.places.size(0), rows.size(1)});
  const kernels::CopySums op = {.copies = input(rows),
                                .places = pointer<int32_t>(copies.places),
                                .addend = input(addend),
                                .rows = sums.size(0),
                                .per_row = narrow_int(copies.places.size(1)),
                                .width = narrow_int(sums.size(1))};
  kernels::sum_copies(op, output(sums), stream());
  return sums;
}

}  // namespace inphase::ops::cuda
