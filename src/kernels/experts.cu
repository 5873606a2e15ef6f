#include "kernels/experts.h"
#include "kernels/gathered_gemm.cuh"

namespace inphase::kernels {
namespace {

static_assert(kExpertBlockCopies == kPatchRows);

__device__ int source_of(const CopyRows& matrix, int copy) {
  return matrix.sources != nullptr ? __ldg(matrix.sources + copy) : copy;
}

/// Multiplies each copy's row by its expert's matrix, which is transposed for kOuter.
template <Major kWeight>
struct RowGemms {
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

  /// An upper bound. Empty patches come last, so blocks that read the same matrix run together and
  /// share it in L2.
  int64_t patches() const {
    return int64_t{layer.copies / kPatchRows + std::min(layer.experts, layer.copies)} * across();
  }

  __device__ Patch patch(int index) const {
    const int block = index / across();
    int expert = 0;
    for (int end = layer.experts; end - expert > 1;) {
      const int middle = (expert + end) / 2;
      const bool reached = layer.first_blocks[middle] <= block;
      expert = reached ? middle : expert;
      end = reached ? end : middle;
    }
    const int first_copy = layer.starts[expert] + (block - layer.first_blocks[expert]) * kPatchRows;
    const int first_column = index % across() * kStripColumns;
    const Extent extent = {min(layer.starts[expert + 1] - first_copy, kPatchRows),
                           min(width() - first_column, kStripColumns),
                           kWeight == Major::kOuter ? layer.inputs : layer.outputs};
    return {extent, expert, first_copy, first_column};
  }

  __device__ int left_source(const Patch& patch, int i) const {
    return source_of(x, patch.first_copy + i);
  }
  __device__ const Bf16* left_row(const Patch& /*patch*/, int source) const {
    return x.rows.row(source);
  }

  __device__ int right_source(const Patch& patch, int i) const {
    return patch.expert * layer.outputs + (kWeight == Major::kOuter ? patch.first_column : 0) + i;
  }
  __device__ const Bf16* right_row(const Patch& patch, int source) const {
    return weight.row(source) + (kWeight == Major::kOuter ? 0 : patch.first_column);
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

/// The same in FP8. The base's layer counts pairs of inputs, so a step is one block of scales.
struct Fp8RowGemms : RowGemms<Major::kOuter> {
  static constexpr int kBlock = 2 * kTile;

  __device__ int right_source(const Patch& patch, int i) const {
    return (side_by_side ? 0 : patch.expert * layer.outputs) + patch.first_column + i;
  }
  __device__ int first_term(const Patch& patch) const {
    return side_by_side ? patch.expert * layer.inputs : 0;
  }
  __device__ const Bf16* right_row(const Patch& patch, int source) const {
    return weight.row(source) + first_term(patch);
  }

  struct ScalesOfSteps {
    const float* rows[2];
    const float* columns[2];
    int64_t row_step;

    __device__ Fp8Scales operator()(int step) const {
      return {{rows[0][step * row_step], rows[1][step * row_step]},
              {columns[0][step], columns[1][step]}};
    }
  };

  __device__ ScalesOfSteps scales(const Patch& patch, int strip) const {
    const auto of_row = [&](int half) {
      return x_scales.data +
             left_source(patch, min(strip * kTile + Tile::row_of_half(half), patch.rows - 1));
    };
    const auto of_column = [&](int column) {
      return weight_scales.row(right_source(patch, column) / kBlock) + first_term(patch) / kTile;
    };
    return {{of_row(0), of_row(1)}, {of_column(0), of_column(patch.columns - 1)}, x_scales.stride};
  }

  Rows<const float> x_scales;
  Rows<const float> weight_scales;
  bool side_by_side;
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

  __device__ Patch patch(int index) const {
    const int block = index / across();
    const int expert = block / down();
    const int first_row = block % down() * kPatchRows;
    const int first_column = index % across() * kStripColumns;
    const Extent extent = {min(layer.outputs - first_row, kPatchRows),
                           min(layer.inputs - first_column, kStripColumns),
                           layer.starts[expert + 1] - layer.starts[expert]};
    return {extent, expert, layer.starts[expert], first_row, first_column};
  }

  __device__ int left_source(const Patch& patch, int i) const {
    return source_of(d_y, patch.first_copy + i);
  }
  __device__ const Bf16* left_row(const Patch& patch, int source) const {
    return d_y.rows.row(source) + patch.first_row;
  }

  __device__ int right_source(const Patch& patch, int i) const {
    return source_of(x, patch.first_copy + i);
  }
  __device__ const Bf16* right_row(const Patch& patch, int source) const {
    return x.rows.row(source) + patch.first_column;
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

}  // namespace

void project_by_expert(const ExpertLayer& layer, CopyRows x, Input weight, Output y,
                       cudaStream_t stream) {
  const RowGemms<Major::kOuter> problem = {layer, x, weight, y};
  multiply_gathered(problem, problem.patches(), stream);
}

void project_by_expert(const Fp8ExpertGemm& op, Output y, cudaStream_t stream) {
  Fp8RowGemms problem = {
      {op.layer, op.x, op.weight, y}, op.x_scales, op.weight_scales, op.side_by_side};
  problem.layer.inputs /= 2;
  multiply_gathered(problem, problem.patches(), stream);
}

void project_back_by_expert(const ExpertLayer& layer, CopyRows d_y, Input weight, Output d_x,
                            cudaStream_t stream) {
  const RowGemms<Major::kInner> problem = {layer, d_y, weight, d_x};
  multiply_gathered(problem, problem.patches(), stream);
}

void accumulate_expert_grads(const ExpertLayer& layer, CopyRows d_y, CopyRows x, float* grad,
                             cudaStream_t stream) {
  const WeightGradients problem = {layer, d_y, x, grad};
  multiply_gathered(problem, problem.patches(), stream);
}

}  // namespace inphase::kernels
