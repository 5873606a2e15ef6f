#include "ops/experts.h"

#include "ops/dispatch.h"
#include "ops/gemm.h"

namespace inphase::ops {
namespace {

[[maybe_unused]] bool use_expert_kernel(const TokenCopies& copies, const Tensor& x,
                                        const Tensor& weight) {
  const bool fits = weight.size(0) / copies.experts() % 8 == 0 && weight.size(1) % 8 == 0;
  return use_kernel("experts'", x, fits, "widths that are multiples of 8");
}

/// One expert's part of the matrices.
struct ExpertShare {
  const TokenCopies& copies;
  int64_t expert;
  int64_t first;
  int64_t count;

  Tensor of(const CopyRows& x) const {
    return x.by_token ? x.rows.index_select(0, copies.sources.narrow(0, first, count))
                      : x.rows.narrow(0, first, count);
  }
  Tensor of_weight(const Tensor& weight) const {
    return weight.unflatten(0, {copies.experts(), -1})[expert];
  }
};

/// Omits the experts that received no tokens.
std::vector<ExpertShare> shares_of(const TokenCopies& copies) {
  const Tensor on_host = copies.starts.cpu();
  const int32_t* starts = on_host.const_data_ptr<int32_t>();
  std::vector<ExpertShare> shares;
  for (int64_t expert = 0; expert < copies.experts(); ++expert) {
    if (starts[expert + 1] > starts[expert]) {
      shares.push_back({copies, expert, starts[expert], starts[expert + 1] - starts[expert]});
    }
  }
  return shares;
}

}  // namespace

TokenCopies::TokenCopies(const Tensor& choices, int64_t experts) {
  if constexpr (kCudaBuilt) {
    if (choices.is_cuda()) {
      cuda::index_copies(*this, choices, experts);
      return;
    }
  }
  Tensor sorted;
  std::tie(sorted, order) = choices.flatten().to(at::kShort).sort(/*stable=*/true, 0, false);
  starts = at::searchsorted(sorted, at::arange(experts + 1, sorted.options()), /*out_int32=*/true);
  sources = at::div(order, choices.size(1), "floor").to(at::kInt);
  const Tensor own = at::arange(count(), starts.options()).masked_fill_(sorted == experts, -1);
  places = at::empty_like(own).scatter_(0, order, own).view(choices.sizes());
}

std::vector<int64_t> TokenCopies::keep_own() {
  const Tensor edges = starts.cpu().to(at::kLong);
  const auto own = edges[-1].item<int64_t>();
  order = order.narrow(0, 0, own);
  sources = sources.narrow(0, 0, own);
  const Tensor counts = edges.diff();
  return {counts.const_data_ptr<int64_t>(), counts.const_data_ptr<int64_t>() + experts()};
}

Tensor map_experts(const TokenCopies& copies, const CopyRows& x, int64_t width,
                   const std::function<Tensor(int64_t expert, const Tensor& rows)>& multiply) {
  Tensor out = at::zeros({copies.count(), width}, x.rows.options());
  for (const ExpertShare& share : shares_of(copies)) {
    share.of({out}).copy_(multiply(share.expert, share.of(x)));
  }
  return out;
}

Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const Tensor& weight,
                         Numerics numerics) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_expert_kernel(copies, x.rows, weight)) {
      return cuda::project_by_expert(copies, x, weight);
    }
  }
  const Tensor matrices = weight.unflatten(0, {copies.experts(), -1});
  return map_experts(copies, x, matrices.size(1), [&](int64_t expert, const Tensor& rows) {
    return project(rows, matrices[expert], {}, numerics);
  });
}

Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const Tensor& weight) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_expert_kernel(copies, d_out.rows, weight)) {
      return cuda::project_back_by_expert(copies, d_out, weight);
    }
  }
  const Tensor matrices = weight.unflatten(0, {copies.experts(), -1});
  return map_experts(copies, d_out, matrices.size(2), [&](int64_t expert, const Tensor& rows) {
    return project_back(rows, matrices[expert]);
  });
}

void accumulate_expert_grads(const TokenCopies& copies, const Tensor& grad, const CopyRows& d_out,
                             const CopyRows& x) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_expert_kernel(copies, x.rows, grad)) {
      cuda::accumulate_expert_grads(copies, grad, d_out, x);
      return;
    }
  }
  for (const ExpertShare& share : shares_of(copies)) {
    accumulate_weight_grad(share.of_weight(grad), share.of(d_out), share.of(x));
  }
}

Tensor sum_copies(const TokenCopies& copies, const Tensor& rows, const Tensor& addend) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_kernel("experts'", rows, rows.size(1) % 8 == 0, "widths that are multiples of 8")) {
      return cuda::sum_copies(copies, rows, addend);
    }
  }
  const Tensor after_zeros = at::constant_pad_nd(widen(rows), {0, 0, 1, 0});
  Tensor sums = at::zeros({copies.places.size(0), rows.size(1)}, after_zeros.options());
  if (addend.defined()) {
    sums.add_(addend);
  }
  for (const Tensor& places : copies.places.unbind(1)) {
    sums.add_(after_zeros.index_select(0, places + 1));
  }
  return sums.to(rows.scalar_type());
}

}  // namespace inphase::ops
