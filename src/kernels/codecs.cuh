#pragma once

#include <cuda_fp8.h>

#include "kernels/common.cuh"
#include "kernels/packed.h"

// Widens codes to bfloat16 in registers, eight at a time. A codec has:
//
//   kWords            the 32-bit words that eight codes take
//   Scale             a scale's bits, as they are stored
//   decode            the eight values, in an order of the codec's choice
//   to_own_order      puts eight other values in that order
//   to_plain_order    the inverse
namespace inphase::kernels {

struct InPlainOrder {
  __device__ static Packed<8> to_own_order(const Packed<8>& x) { return x; }
  __device__ static Packed<8> to_plain_order(const Packed<8>& x) { return x; }
};

/// One mask takes nibbles i and i + 4 from a word, so those make a pair.
struct InNibbleOrder {
  static constexpr int kWords = 1;
  using Scale = uint16_t;

  __device__ static Packed<8> to_own_order(const Packed<8>& x) {
    const uint32_t* p = x.pairs;
    return {lows(p[0], p[2]), highs(p[0], p[2]), lows(p[1], p[3]), highs(p[1], p[3])};
  }
  __device__ static Packed<8> to_plain_order(const Packed<8>& x) {
    const uint32_t* p = x.pairs;
    return {lows(p[0], p[1]), lows(p[2], p[3]), highs(p[0], p[1]), highs(p[2], p[3])};
  }

  __device__ static uint32_t lows(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
  __device__ static uint32_t highs(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

  /// a * b + c on pairs of bfloat16, rounded once. The default c is minus zero.
  __device__ static uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c = 0x80008000U) {
    uint32_t result = 0;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }
};

struct PlainCodec : InPlainOrder {
  static constexpr int kWords = 4;
  using Scale = uint8_t;  // never read

  __device__ static Packed<8> decode(const uint32_t* words, Scale /*scale*/) {
    return {words[0], words[1], words[2], words[3]};
  }
};

struct Fp8Codec : InPlainOrder {
  static constexpr int kWords = 2;
  using Scale = float;

  /// Ties round away from zero, as for all weights.
  __device__ static Packed<8> decode(const uint32_t* words, Scale scale) {
    Packed<8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto codes = static_cast<__nv_fp8x2_storage_t>(words[i / 2] >> (i % 2 * 16));
      const float2 pair = __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3)));
      values.pairs[i] = __byte_perm(__float_as_uint(pair.x * scale) + 0x8000,
                                    __float_as_uint(pair.y * scale) + 0x8000, 0x7632);
    }
    return values;
  }
};

struct Int4Codec : InNibbleOrder {
  /// A code in the low bits of 128.0 adds itself to that, so taking off 136 leaves the level.
  __device__ static Packed<8> decode(const uint32_t* words, Scale scale) {
    constexpr uint32_t k128 = 0x43004300U;
    constexpr uint32_t kOne = 0x3f803f80U;
    constexpr uint32_t kMinus136 = 0xc308c308U;
    Packed<8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t biased = 0;  // (codes & mask) | k128, which the compiler would do in two steps
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
          : "=r"(biased)
          : "r"(words[0] >> (4 * i)), "r"(k128));
      const uint32_t levels = fma_pairs(biased, kOne, kMinus136);
      values.pairs[i] = fma_pairs(levels, lows(scale, scale));
    }
    return values;
  }
};

struct Fp4Codec : InNibbleOrder {
  /// With its bits in bfloat16's fields, a code is its value over 2^126, subnormals included.
  __device__ static Packed<8> decode(const uint32_t* words, Scale scale) {
    constexpr uint32_t kTwoTo126 = 0x7e807e80U;
    Packed<8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = words[0] >> (4 * i);
      const uint32_t tiny = (codes << 6 & 0x01c001c0U) | (codes << 12 & 0x80008000U);
      values.pairs[i] = fma_pairs(fma_pairs(tiny, kTwoTo126), lows(scale, scale));
    }
    return values;
  }
};

template <typename Visit>
void with_codec(Encoding encoding, Visit visit) {
  switch (encoding) {
    case Encoding::kPlain:
      return visit(PlainCodec());
    case Encoding::kFp8:
      return visit(Fp8Codec());
    case Encoding::kFp4:
      return visit(Fp4Codec());
    case Encoding::kInt4:
      return visit(Int4Codec());
  }
}

}  // namespace inphase::kernels
