#include <ATen/Parallel.h>

#include "ops/cpu/ops.h"
#include "ops/cpu/views.h"

namespace inphase::ops::cpu {
namespace {

// Large tasks repack their operands less often, and small ones keep all threads busy.
constexpr int64_t kMostTaskRows = 384;
constexpr int64_t kMostTaskColumns = 1024;
constexpr int64_t kLeastTaskColumns = 64;
constexpr int64_t kTasksPerThread = 4;

// This many multiply-adds take about as long as one element of a row-wise job.
constexpr int64_t kTermsPerElement = 32;

Tensor as_factor(const Tensor& x) {
  return x.stride(0) == 1 ? x : with_dense_rows(x);
}

void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& addend) {
  TORCH_CHECK(takes(a) && takes(b) && a.size(1) == b.size(0), "cannot multiply ", a.toString(),
              a.sizes(), " by ", b.toString(), b.sizes());
  if (out.numel() == 0) {
    return;
  }
  const int64_t rows = out.size(0);
  const int64_t columns = out.size(1);
  const int64_t down = ceil_div(rows, kMostTaskRows);
  const int64_t wanted_across = std::max(ceil_div(kTasksPerThread * at::get_num_threads(), down),
                                         ceil_div(columns, kMostTaskColumns));
  const Tensor left = as_factor(a);
  const Tensor right = as_factor(b);
  const Gemm job = {
      .product = {matrix(left), matrix(right), view(out), view(addend), rows, columns, a.size(1)},
      .task_rows = ceil_div(rows, down),
      .task_columns = round_up(ceil_div(columns, wanted_across), kLeastTaskColumns),
  };
  launch(job, ceil_div(rows, job.task_rows) * ceil_div(columns, job.task_columns),
         b.numel() + rows * b.numel() / kTermsPerElement);
}

}  // namespace

bool outruns_blas() {
#if defined(__x86_64__)
  return instruction_set() == Isa::kAvx512 && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Tensor product(const Tensor& a, const Tensor& b, const Tensor& addend) {
  const Tensor out = empty_floats({a.size(0), b.size(1)});
  multiply_into(out, a, b, as_floats(addend));
  return out.to(a.scalar_type());
}

void add_gemm(const Tensor& sums, const Tensor& a, const Tensor& b) {
  TORCH_CHECK(sums.stride(1) == 1 && sums.size(0) == a.size(0) && sums.size(1) == b.size(1),
              "the sums must be dense rows of the product's shape");
  multiply_into(sums, a, b, sums);
}

}  // namespace inphase::ops::cpu
