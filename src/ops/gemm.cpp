#include "ops/gemm.h"

#include "core/error.h"
#include "ops/batch_invariance.h"
#include "ops/cpu/ops.h"
#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

[[maybe_unused]] bool use_cublas(const Tensor& x, const Tensor& weight) {
  return use_kernel("matrix product", x, weight.size(0) % 8 == 0 && weight.size(1) % 8 == 0,
                    "widths that are multiples of 8");
}

/// Whether to use our CPU kernel for speed, even where batch invariance is not needed.
bool prefer_cpu_kernel(const Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && cpu::outruns_blas();
}

}  // namespace

Tensor project(const Tensor& x, const Tensor& weight, const Tensor& residual, Numerics numerics) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_cublas(x, weight)) {
      return cuda::project(x, weight, residual, numerics);
    }
  }
  const bool needs_one_order = numerics == Numerics::kExact || BatchInvariantCpuGemms::are_on();
  if (needs_one_order ? cpu::takes(x) : prefer_cpu_kernel(x)) {
    return cpu::product(x, weight.t(), residual);
  }
  require(numerics == Numerics::kFast || x.is_cpu(),
          "exact mode on a GPU needs widths that are multiples of 8, but a weight has the shape ",
          weight.sizes());
  return residual.defined() ? at::addmm(residual, x, weight.t()) : at::mm(x, weight.t());
}

Tensor project_wide(const Tensor& x, const Tensor& weight, Numerics numerics) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_cublas(x, weight)) {
      return cuda::project_wide(x, weight, numerics);
    }
  }
  return x.is_cpu() ? project(widen(x), widen(weight), {}, numerics)
                    : at::mm(widen(x), widen(weight).t());
}

Tensor project_back(const Tensor& d_out, const Tensor& weight, const Tensor& addend) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_cublas(d_out, weight)) {
      return cuda::project_back(d_out, weight, addend);
    }
  }
  Tensor d_x = prefer_cpu_kernel(d_out) ? cpu::product(d_out, weight, {}) : at::mm(d_out, weight);
  return addend.defined() ? d_x.add_(addend) : d_x;
}

void accumulate_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (use_cublas(x, grad)) {
      cuda::accumulate_weight_grad(grad, d_out, x);
      return;
    }
  }
  // Our kernel wins for bfloat16 too, since the BLAS path below computes in float32.
  if (cpu::takes(x) && cpu::outruns_blas()) {
    cpu::add_gemm(grad, d_out.t(), x);
    return;
  }
  grad.addmm_(widen(d_out).t(), widen(x));
}

Tensor with_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x,
                        const std::function<Tensor()>& input_grad) {
  if (!grad.defined()) {
    return input_grad();
  }
  if constexpr (kCudaBuilt) {
    if (use_cublas(x, grad)) {
      return cuda::with_weight_grad(grad, d_out, x, input_grad);
    }
  }
  accumulate_weight_grad(grad, d_out, x);
  return input_grad();
}

Tensor project_groups(const Tensor& x, const Tensor& weights) {
  const at::NoGradGuard no_grad;
  Tensor out = at::empty({x.size(0), x.size(1), weights.size(1)}, x.options());
  Tensor by_group = out.transpose(0, 1);
  at::bmm_out(by_group, x.transpose(0, 1), weights.transpose(1, 2));
  return out;
}

void accumulate_group_grads(const Tensor& grad, const Tensor& d_out, const Tensor& x) {
  const at::NoGradGuard no_grad;
  const Tensor left = d_out.permute({1, 2, 0});
  const Tensor right = x.transpose(0, 1);
  const bool widens_itself = x.is_cuda() && x.scalar_type() == at::kBFloat16;
  grad.add_(widens_itself ? at::bmm(left, right, at::kFloat) : at::bmm(widen(left), widen(right)));
}

}  // namespace inphase::ops
