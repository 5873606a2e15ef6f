// cuBLASLt directly, because ATen can neither add a residual without copying it first nor
// accumulate a bfloat16 GEMM into float32 in place.

#include "ops/gemm.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Exceptions.h>

#include <bit>

#include "kernels/thin_gemm.h"
#include "ops/cuda/fp8.h"
#include "ops/cuda/stream_order.h"
#include "ops/cuda/views.h"
#include "ops/skinny_gemm.h"

namespace inphase::ops::cuda {
namespace {

constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

/// cuBLAS is column-major, so it sees a row-major matrix as its transpose.
cublasLtMatrixLayoutOpaque_t layout_of(const Tensor& matrix, int64_t extra_rows = 0) {
  TORCH_CHECK(has_aligned_rows(matrix), "a matrix product was given unaligned rows");
  cublasLtMatrixLayoutOpaque_t layout;
  cudaDataType type = matrix.scalar_type() == at::kFloat ? CUDA_R_32F : CUDA_R_16BF;
  if (matrix.scalar_type() == at::kFloat8_e4m3fn) {
    type = CUDA_R_8F_E4M3;
  }
  TORCH_CUDABLAS_CHECK(cublasLtMatrixLayoutInit(&layout, type, matrix.size(1),
                                                matrix.size(0) + extra_rows, matrix.stride(0)));
  return layout;
}

/// Whether a GEMM keeps the GPU busy for about 0.1 ms or more.
bool is_long(int64_t rows, const Tensor& weight) {
  return rows >= 2048 && rows * weight.numel() >= int64_t{1} << 35;
}

/// A shape that cuBLASLt has not seen costs the host 0.2 to 4 ms, and nearly every prefill has a
/// new number of rows. So short GEMMs share the algorithms of four sizes to an octave. Longer ones
/// hide most of that time, and gain from an algorithm for their own rows.
int64_t rows_to_plan_for(int64_t rows, const Tensor& weight) {
  constexpr int64_t kMostSharedRows = 8192;
  const auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(rows)) / 4;
  const bool shares = step > 0 && rows < kMostSharedRows && !is_long(rows, weight);
  return shares ? round_up(rows, step) : rows;
}

struct Factor {
  const Tensor& matrix;
  cublasOperation_t operation;
  const float* scales = nullptr;  // of an FP8 matrix
  cublasLtMatmulMatrixScale_t scaling = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
};

/// out = left * right + addend, where the addend may be undefined or `out` itself.
void multiply(const Tensor& out, Factor left, Factor right, const Tensor& addend,
              Numerics numerics = Numerics::kFast) {
  cublasLtMatmulDescOpaque_t product;
  TORCH_CUDABLAS_CHECK(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    TORCH_CUDABLAS_CHECK(cublasLtMatmulDescSetAttribute(
        &product, attribute, static_cast<const void*>(&value), sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, right.operation);
  set(CUBLASLT_MATMUL_DESC_TRANSB, left.operation);
  if (left.scales != nullptr) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, right.scales);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, right.scaling);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, left.scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, left.scaling);
  }

  cublasLtMatmulPreferenceOpaque_t preference;
  TORCH_CUDABLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    TORCH_CUDABLAS_CHECK(
        cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  if (numerics == Numerics::kExact) {
    // Without split-K, tensor cores accumulate in order, 16 terms at a time, at any tile size.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});
    prefer(CUBLASLT_MATMUL_PREF_IMPL_MASK, uint64_t{~CUBLASLT_NUMERICAL_IMPL_FLAGS_FMA});
  } else {
    // Split-K partial sums stay in float32.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(attribute, uint32_t{16});
  }

  const Tensor& base = addend.defined() ? addend : out;
  auto a = layout_of(right.matrix);
  auto b = layout_of(left.matrix);
  auto c = layout_of(base);
  auto d = layout_of(out);
  cublasLtHandle_t handle = at::cuda::getCurrentCUDABlasLtHandle();
  cublasLtMatmulHeuristicResult_t choice = {};
  int choices = 0;
  const auto choose = [&](int64_t extra_rows) {
    auto planned_b = layout_of(left.matrix, extra_rows);
    auto planned_c = layout_of(base, extra_rows);
    auto planned_d = layout_of(out, extra_rows);
    TORCH_CUDABLAS_CHECK(cublasLtMatmulAlgoGetHeuristic(handle, &product, &a, &planned_b,
                                                        &planned_c, &planned_d, &preference, 1,
                                                        &choice, &choices));
  };
  const bool is_projection = left.operation == CUBLAS_OP_N && left.scales == nullptr;
  const int64_t extra_rows =
      is_projection ? rows_to_plan_for(out.size(0), right.matrix) - out.size(0) : 0;
  choose(extra_rows);
  if (cublasLtMatmulHeuristicResult_t checked = {};
      extra_rows > 0 && (choices == 0 ||
                         cublasLtMatmulAlgoCheck(handle, &product, &a, &b, &c, &d, &choice.algo,
                                                 &checked) != CUBLAS_STATUS_SUCCESS ||
                         checked.workspaceSize > choice.workspaceSize)) {
    choose(0);
  }
  TORCH_CHECK(choices > 0, "cuBLASLt has no algorithm for a product of shape ", out.sizes());

  const Tensor workspace = empty(out, {static_cast<int64_t>(choice.workspaceSize)}, at::kByte);
  const float alpha = 1;
  const float beta = addend.defined() ? 1 : 0;
  TORCH_CUDABLAS_CHECK(cublasLtMatmul(handle, &product, &alpha, right.matrix.const_data_ptr(), &a,
                                      left.matrix.const_data_ptr(), &b, &beta,
                                      base.const_data_ptr(), &c, out.data_ptr(), &d, &choice.algo,
                                      workspace.data_ptr(), choice.workspaceSize, stream()));
}

}  // namespace

Tensor project(const Tensor& x, const Tensor& weight, const Tensor& residual, Numerics numerics) {
  if (is_skinny(x, weight)) {
    return skinny_gemm(x, {weight}, {.residual = residual, .numerics = numerics});
  }
  Tensor out = empty(x, {x.size(0), weight.size(0)});
  if (numerics == Numerics::kFast && x.size(0) <= kernels::kThinRows && x.size(1) % 32 == 0) {
    kernels::thin_gemm({input(x), input(weight), input(residual), narrow_int(x.size(0)),
                        narrow_int(x.size(1)), narrow_int(weight.size(0))},
                       output(out), stream());
  } else {
    multiply(out, {x, CUBLAS_OP_N}, {weight, CUBLAS_OP_T}, residual, numerics);
  }
  return out;
}

Tensor project_wide(const Tensor& x, const Tensor& weight, Numerics numerics) {
  if (is_skinny(x, weight)) {
    return skinny_gemm(x, {weight}, {.wide = true, .numerics = numerics});
  }
  Tensor out = empty(x, {x.size(0), weight.size(0)}, at::kFloat);
  multiply(out, {x, CUBLAS_OP_N}, {weight, CUBLAS_OP_T}, {}, numerics);
  return out;
}

void multiply_fp8(const Tensor& out, const Rounded& left, const Rounded& right, Fp8Blocks blocks,
                  const Tensor& addend) {
  const auto scaling = blocks == Fp8Blocks::k128x128 ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                                                     : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  multiply(out, {left.values, CUBLAS_OP_N, pointer(left.scales)},
           {right.values, CUBLAS_OP_T, pointer(right.scales), scaling}, addend);
}

Tensor project_back(const Tensor& d_out, const Tensor& weight, const Tensor& addend) {
  Tensor d_x = empty(d_out, {d_out.size(0), weight.size(1)});
  multiply(d_x, {d_out, CUBLAS_OP_N}, {weight, CUBLAS_OP_N}, addend);
  return d_x;
}

void accumulate_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x) {
  multiply(grad, {d_out, CUBLAS_OP_T}, {x, CUBLAS_OP_N}, grad);
}

// A GEMM's last wave of tiles leaves SMs idle, which the other GEMM then takes.
Tensor with_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x,
                        const std::function<Tensor()>& input_grad) {
  const auto weight_grad = [&] { accumulate_weight_grad(grad, d_out, x); };
  if (!is_long(x.size(0), grad)) {
    weight_grad();
    return input_grad();
  }
  static const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  Tensor d_x;
  fork_and_join(side, weight_grad, [&] { d_x = input_grad(); });
  return d_x;
}

}  // namespace inphase::ops::cuda
