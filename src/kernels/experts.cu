#include "kernels/experts.h"
#include "kernels/gathered_product.cuh"

namespace inphase::kernels {
namespace {

__device__ const Bf16* row_of(const CopyRows& matrix, int copy) {
  return matrix.rows.row(matrix.sources != nullptr ? matrix.sources[copy] : copy);
}

/// Each copy's row times its expert's matrix: the transposed one for kOuter.
template <Major kWeight>
struct RowProducts {
  static constexpr Major kLeft = Major::kOuter;
  static constexpr Major kRight = kWeight;

  struct Patch : Extent {
    int expert;
    int first_copy;
    int first_column;
  };

  __host__ __device__ int width() const {
    return kWeight == Major::kOuter ? layer.outputs : layer.inputs;
  }
  __host__ __device__ int across() const { return blocks_for(width(), kStripColumns); }
  int64_t patches() const { return int64_t{layer.copies / kPatchRows + layer.experts} * across(); }

  /// Numbering the experts' blocks of rows like this leaves each enough, and needs no sum.
  __device__ int first_block(int expert) const {
    return layer.starts[expert] / kPatchRows + expert;
  }

  __device__ Patch patch(int64_t index) const {
    const int block = static_cast<int>(index) / across();
    int expert = 0;
    for (int end = layer.experts; end - expert > 1;) {
      const int middle = (expert + end) / 2;
      const bool reached = first_block(middle) <= block;
      expert = reached ? middle : expert;
      end = reached ? end : middle;
    }
    const int first_copy = layer.starts[expert] + (block - first_block(expert)) * kPatchRows;
    const int first_column = static_cast<int>(index) % across() * kStripColumns;
    const Extent extent = {min(layer.starts[expert + 1] - first_copy, kPatchRows),
                           min(width() - first_column, kStripColumns),
                           kWeight == Major::kOuter ? layer.inputs : layer.outputs};
    return {extent, expert, first_copy, first_column};
  }

  __device__ const Bf16* left_row(const Patch& patch, int i) const {
    return row_of(x, patch.first_copy + i);
  }

  __device__ const Bf16* right_row(const Patch& patch, int i) const {
    const int64_t row = int64_t{patch.expert} * layer.outputs + i;
    return kWeight == Major::kOuter ? weight.row(row + patch.first_column)
                                    : weight.row(row) + patch.first_column;
  }

  __device__ void finish(const Patch& patch, int row, int half, const Strip& sums) const {
    Bf16* out = row < patch.rows ? y.row(patch.first_copy + row) + patch.first_column : nullptr;
    store_strip_row(out, half, patch.columns, [&](int i) { return sums[i]; });
  }

  ExpertLayer layer;
  CopyRows x;
  Input weight;
  Output y;
};

/// Each element has one writer, so the sums are the same on every run.
struct WeightGradients {
  static constexpr Major kLeft = Major::kInner;
  static constexpr Major kRight = Major::kInner;

  struct Patch : Extent {
    int expert;
    int first_copy;
    int first_row;
    int first_column;
  };

  __host__ __device__ int down() const { return blocks_for(layer.outputs, kPatchRows); }
  __host__ __device__ int across() const { return blocks_for(layer.inputs, kStripColumns); }
  int64_t patches() const { return int64_t{layer.experts} * down() * across(); }

  __device__ Patch patch(int64_t index) const {
    const int block = static_cast<int>(index) / across();
    const int expert = block / down();
    const int first_row = block % down() * kPatchRows;
    const int first_column = static_cast<int>(index) % across() * kStripColumns;
    const Extent extent = {min(layer.outputs - first_row, kPatchRows),
                           min(layer.inputs - first_column, kStripColumns),
                           layer.starts[expert + 1] - layer.starts[expert]};
    return {extent, expert, layer.starts[expert], first_row, first_column};
  }

  __device__ const Bf16* left_row(const Patch& patch, int i) const {
    return row_of(d_y, patch.first_copy + i) + patch.first_row;
  }

  __device__ const Bf16* right_row(const Patch& patch, int i) const {
    return row_of(x, patch.first_copy + i) + patch.first_column;
  }

  __device__ void finish(const Patch& patch, int row, int half, const Strip& sums) const {
    const int64_t weight_row = int64_t{patch.expert} * layer.outputs + patch.first_row + row;
    float* out = grad + weight_row * layer.inputs + patch.first_column;
    add_strip_row(row < patch.rows ? out : nullptr, half, patch.columns, sums);
  }

  ExpertLayer layer;
  CopyRows d_y;
  CopyRows x;
  float* grad;
};

constexpr int kSumThreads = 256;

__global__ void sum_copies_kernel(CopySums op, Output sums) {
  const int64_t row = thread_id() / (op.width / 8);
  const int column = static_cast<int>(thread_id() % (op.width / 8)) * 8;
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  Floats<8> sum = op.addend.data != nullptr ? load(op.addend.row(row) + column) : Floats<8>{};
#pragma unroll 4
  for (int copy = 0; copy < op.per_row; ++copy) {
    const int place = op.places[row * op.per_row + copy];
    const Floats<8> x = place >= 0 ? load(op.copies.row(place) + column) : Floats<8>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum[i] += x[i];
    }
  }
  store(sums.row(row) + column, sum);
}

}  // namespace

void project_by_expert(const ExpertLayer& layer, CopyRows x, Input weight, Output y,
                       cudaStream_t stream) {
  const RowProducts<Major::kOuter> problem = {layer, x, weight, y};
  multiply_gathered(problem, problem.patches(), stream);
}

void project_back_by_expert(const ExpertLayer& layer, CopyRows d_y, Input weight, Output d_x,
                            cudaStream_t stream) {
  const RowProducts<Major::kInner> problem = {layer, d_y, weight, d_x};
  multiply_gathered(problem, problem.patches(), stream);
}

void accumulate_expert_grads(const ExpertLayer& layer, CopyRows d_y, CopyRows x, float* grad,
                             cudaStream_t stream) {
  const WeightGradients problem = {layer, d_y, x, grad};
  multiply_gathered(problem, problem.patches(), stream);
}

void sum_copies(const CopySums& op, Output sums, cudaStream_t stream) {
  const dim3 blocks(blocks_for(op.rows * op.width / 8, kSumThreads));
  launch(sum_copies_kernel, {blocks, kSumThreads}, stream, op, sums);
}

}  // namespace inphase::kernels
