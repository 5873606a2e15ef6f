#pragma once

#include "kernels/packed.h"
#include "kernels/split_norm.h"

namespace inphase::kernels {

inline constexpr int kSkinnyRows = 64;
inline constexpr int kSkinnyTokens = 16;  // with experts; more are faster sorted by expert

/// The width of the MMA that takes this many rows.
constexpr int skinny_padded_rows(int rows) {
  return rows <= 8 ? 8 : rows <= 16 ? 16 : rows <= 32 ? 32 : 64;
}

/// The factors of x * weight', as bytes.
struct SkinnyFactors {
  Rows<const uint8_t> x;
  Rows<const uint8_t> weight;
  int row_bytes;  // of x, and of a weight that is not packed; a multiple of 16
};

/// A GEMM on Hopper for at most kSkinnyRows rows of x, where reading the weight is nearly all the
/// work. Each option is off while its pointer is null.
///
/// In a CUDA graph the weights are read while earlier kernels still run, so they must not be those
/// kernels' results.
struct SkinnyGemm {
  SkinnyFactors main;     // bfloat16, or E4M3 if there are `scales`
  SkinnyFactors adapter;  // LoRA's second GEMM, which is added; only to bfloat16
  int rows;
  int weight_rows;  // a multiple of 8, and for a SwiGLU of 16

  /// Unless it is plain, `main.weight` holds its codes, which are widened to bfloat16 in registers.
  /// It must pass `skinny_takes`. Not with `scales` or `in_order`.
  PackedWeight packed;

  /// One for each 128 columns of a row of x, and for each 128x128 block of the weight.
  struct Scales {
    Rows<const float> x;       // [column block, row], padded to a multiple of 4 rows
    Rows<const float> weight;  // [row block, column block], padded to an even number of columns
  } scales;

  /// `main.weight` holds one matrix after another, each of `weight_rows`. A token has a copy for
  /// each of its experts, which must differ.
  ///
  /// Between the two GEMMs of a SwiGLU network, each copy has a row for every token. Only those of
  /// an expert's first copy are written and read. The second GEMM's result has one row for each
  /// copy.
  struct Experts {
    const int64_t* choices;  // [rows, per_token], for at most kSkinnyTokens rows
    int per_token;
    int count;
  } experts;

  /// Each sum runs over the inner dimension in order, as in an unsplit GEMM of any size. Not for
  /// FP8.
  bool in_order;

  NormFinish norm_of_x;

  bool swiglu;  // the weight's first half is the gate's, and the result is half as wide
  Input residual;
  Output out;
  Rows<float> wide_out;   // in place of `out`
  NormStart norm_of_out;  // not with `swiglu` or `wide_out`
};

bool skinny_takes(const PackedWeight& weight);

/// How many sums of squares the GEMM leaves for each row, if it begins a norm.
int skinny_norm_parts(const SkinnyGemm& op);

void skinny_gemm(const SkinnyGemm& op, cudaStream_t stream);

}  // namespace inphase::kernels
