#pragma once

#include "kernels/encoding.h"
#include "kernels/experts.h"

// Kernels on weights that stay quantised in memory.
namespace inphase::kernels {

/// A weight's value is its code's times its block's scale, rounded to bfloat16.
struct PackedWeight {
  Encoding encoding;  // kPlain is bfloat16, and has no scales
  Rows<const uint8_t> codes;
  Rows<const uint8_t> scales;  // float32 for FP8, and otherwise bfloat16
  int columns;                 // a multiple of 8, as `block_columns` is
  int block_rows;
  int block_columns;

  /// FP8's scales are all exact in bfloat16, and lie from 2^-100 to 2^7.
  bool has_short_scales;
};

/// The values in 16 bytes of codes, which is what a thread of `packed_gemm` loads at once.
constexpr int piece_columns(Encoding encoding) {
  return encoding == Encoding::kPlain ? 8 : encoding == Encoding::kFp8 ? 16 : 32;
}

void unpack(const PackedWeight& weight, int64_t rows, Output out, cudaStream_t stream);

/// x * weight' + low * up' + addend, where reading the weight is nearly all the work. The weight is
/// widened in registers, so the factors are those of a GEMM after `unpack`. Its columns and its
/// blocks must be whole pieces.
struct PackedGemm {
  ExpertLayer layer;  // with null `starts`, a dense layer on `copies` rows
  CopyRows x;
  PackedWeight weight;
  Input low;        // LoRA's second GEMM, which has a row for each copy; may be null
  PackedWeight up;  // plain
  Input addend;     // may be null
};

void packed_gemm(const PackedGemm& op, Output out, cudaStream_t stream);

/// x * weight' + addend on Hopper, for some hundreds of rows of x: too many for the skinny GEMM,
/// and too few to repay `unpack`. The weight must pass `skinny_takes`, and is read as that GEMM
/// reads it: widened in registers, and without waiting for earlier kernels.
struct WideningGemm {
  Input x;
  PackedWeight weight;  // not plain
  Input addend;         // may be null
  int rows;
  int outputs;  // a multiple of 8

  /// If set, the weight is a matrix of `outputs` rows for each expert, and x has a row for each
  /// copy.
  const int32_t* starts;  // [experts + 1]: copies are sorted by expert
  int experts;
};

void widening_gemm(const WideningGemm& op, Output out, cudaStream_t stream);

}  // namespace inphase::kernels
