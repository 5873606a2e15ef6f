#pragma once

#include "kernels/types.h"

// The experts' grouped GEMMs. A "copy" is one (token, expert) pair. Widths are multiples of 8.
namespace inphase::kernels {

inline constexpr int kExpertBlockCopies = 128;

/// One linear layer of each expert, and the copies that it serves.
struct ExpertLayer {
  const int32_t* starts;        // [experts + 1]: copies are sorted by expert
  const int32_t* first_blocks;  // like `starts`, in blocks of kExpertBlockCopies
  int experts;
  int copies;  // no fewer than the last of `starts`
  int inputs;
  int outputs;
};

/// A matrix with a row for each copy: row `sources[i]` of `rows`, or row i if that is null.
struct CopyRows {
  Input rows;
  const int32_t* sources;
};

/// `weight` is [experts * outputs, inputs].
void project_by_expert(const ExpertLayer& layer, CopyRows x, Input weight, Output y,
                       cudaStream_t stream);
void project_back_by_expert(const ExpertLayer& layer, CopyRows d_y, Input weight, Output d_x,
                            cudaStream_t stream);
void accumulate_expert_grads(const ExpertLayer& layer, CopyRows d_y, CopyRows x, float* grad,
                             cudaStream_t stream);

/// `project_by_expert` on Hopper's FP8 tensor cores. Both operands are E4M3, with each two values
/// passed off as one of bfloat16, and both widths are multiples of 128.
struct Fp8ExpertGemm {
  ExpertLayer layer;
  CopyRows x;
  Rows<const float> x_scales;       // [128 columns, row]
  Input weight;                     // [experts * outputs, inputs]
  Rows<const float> weight_scales;  // [128 rows, 128 columns]
  bool side_by_side;                // the weight is [outputs, experts * inputs] instead
};

void project_by_expert(const Fp8ExpertGemm& op, Output y, cudaStream_t stream);

inline constexpr int kMostCopiesSortedAtOnce = 1024;

/// A stable sort of a few choices, in one block. `order` gets their places before it.
void sort_copies(const int64_t* choices, int count, int16_t* sorted, int64_t* order,
                 cudaStream_t stream);

/// Fills in the rest of `ops::TokenCopies`, from the choices once they are sorted.
struct CopyIndex {
  const int16_t* sorted;
  const int64_t* order;
  int copies;
  int per_row;
  int experts;
  int32_t* starts;
  int32_t* first_blocks;
  int32_t* sources;
  int32_t* places;
};

void index_copies(const CopyIndex& op, cudaStream_t stream);

/// Adds up each token's copies in order, in float32.
struct CopySums {
  Input copies;
  const int32_t* places;  // [rows, per_row]: rows of `copies`, or -1
  Input addend;           // may be null
  int64_t rows;
  int per_row;
  int width;
};

void sum_copies(const CopySums& op, Output sums, cudaStream_t stream);

}  // namespace inphase::kernels
