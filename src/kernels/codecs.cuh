#pragma once

#include <cuda_fp8.h>

#include "kernels/common.cuh"
#include "kernels/packed.h"

// Widens codes to bfloat16 in registers, eight at a time. A codec has:
//
//   kWords            the 32-bit words that eight codes take
//   Scale             a scale's bits, as they are stored
//   decode            the eight values, in an order of the codec's choice
//   decode_pair       only values 2 * pair and 2 * pair + 1 of those eight, in the plain order
//   to_own_order      puts eight other values in that order
//   to_plain_order    the inverse
namespace inphase::kernels {

/// `__byte_perm` without the instruction that masks a selector which is not a constant.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

__device__ inline uint32_t low_halves(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x5410);
}
__device__ inline uint32_t high_halves(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x7632);
}

/// a * b + c on pairs of bfloat16, rounded once. The default c is minus zero.
__device__ inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c = 0x80008000U) {
  uint32_t result = 0;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

struct InPlainOrder {
  __device__ static Packed<8> to_own_order(const Packed<8>& x) { return x; }
  __device__ static Packed<8> to_plain_order(const Packed<8>& x) { return x; }
};

/// One mask takes nibbles i and i + 4 from a word, so those make a pair. `Format::widen` gives the
/// values of nibbles 0 and 4.
template <typename Format>
struct InNibbleOrder {
  static constexpr int kWords = 1;
  using Scale = uint16_t;

  __device__ static Packed<8> decode(const uint32_t* words, Scale scale) {
    Packed<8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values.pairs[i] = Format::widen(words[0] >> (4 * i), scale);
    }
    return values;
  }

  /// The product copies a byte's upper nibble to nibble 4.
  __device__ static uint32_t decode_pair(const uint32_t* words, int pair, Scale scale) {
    return Format::widen(pick_bytes(words[0], 0, 0x4440 + pair) * 0x1001U, scale);
  }

  __device__ static Packed<8> to_own_order(const Packed<8>& x) {
    const uint32_t* p = x.pairs;
    return {low_halves(p[0], p[2]), high_halves(p[0], p[2]), low_halves(p[1], p[3]),
            high_halves(p[1], p[3])};
  }
  __device__ static Packed<8> to_plain_order(const Packed<8>& x) {
    const uint32_t* p = x.pairs;
    return {low_halves(p[0], p[1]), low_halves(p[2], p[3]), high_halves(p[0], p[1]),
            high_halves(p[2], p[3])};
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

  __device__ static Packed<8> decode(const uint32_t* words, Scale scale) {
    Packed<8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values.pairs[i] = widen(words[i / 2] >> (i % 2 * 16), scale);
    }
    return values;
  }

  __device__ static uint32_t decode_pair(const uint32_t* words, int pair, Scale scale) {
    return widen(pick_bytes(words[0], words[1], 0x10 + 0x22 * pair), scale);
  }

  /// The values of the two lowest bytes. Ties round away from zero, as for all weights.
  __device__ static uint32_t widen(uint32_t codes, Scale scale) {
    const auto both = static_cast<__nv_fp8x2_storage_t>(codes);
    const float2 pair = __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(both, __NV_E4M3)));
    return __byte_perm(__float_as_uint(pair.x * scale) + 0x8000,
                       __float_as_uint(pair.y * scale) + 0x8000, 0x7632);
  }
};

/// The same values in four instructions a pair, not nine, if `has_short_scales`.
struct ShortFp8Codec : InPlainOrder {
  static constexpr int kWords = 2;
  using Scale = float;

  __device__ static Packed<8> decode(const uint32_t* words, Scale scale) {
    Packed<8> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values.pairs[i] = decode_pair(words, i, scale);
    }
    return values;
  }

  /// Each code is extended by its sign to 16 bits, and moved to bfloat16's fields. There it is its
  /// value over 2^120, subnormals included. Adding that to the product only breaks a tie, away from
  /// zero.
  __device__ static uint32_t decode_pair(const uint32_t* words, int pair, Scale scale) {
    const uint32_t tiny = pick_bytes(words[0], words[1], 0x9180 + 0x2222 * pair) << 4 & 0x87f087f0U;
    const uint32_t factor = __float_as_uint(scale * 0x1p120F);
    return fma_pairs(tiny, high_halves(factor, factor), tiny);
  }
};

struct Int4Format {
  /// A code in the low bits of 128.0 adds itself to that, so taking off 136 leaves the level.
  __device__ static uint32_t widen(uint32_t codes, uint16_t scale) {
    constexpr uint32_t k128 = 0x43004300U;
    constexpr uint32_t kOne = 0x3f803f80U;
    constexpr uint32_t kMinus136 = 0xc308c308U;
    uint32_t biased = 0;  // (codes & mask) | k128, which the compiler would do in two steps
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(codes), "r"(k128));
    return fma_pairs(fma_pairs(biased, kOne, kMinus136), low_halves(scale, scale));
  }
};

struct Fp4Format {
  /// With its bits in bfloat16's fields, a code is its value over 2^126, subnormals included.
  __device__ static uint32_t widen(uint32_t codes, uint16_t scale) {
    constexpr uint32_t kTwoTo126 = 0x7e807e80U;
    const uint32_t tiny = (codes << 6 & 0x01c001c0U) | (codes << 12 & 0x80008000U);
    return fma_pairs(fma_pairs(tiny, kTwoTo126), low_halves(scale, scale));
  }
};

struct Int4Codec : InNibbleOrder<Int4Format> {};
struct Fp4Codec : InNibbleOrder<Fp4Format> {};

template <typename Codec>
inline constexpr bool kIsPacked = !std::is_same_v<Codec, PlainCodec>;

template <typename Visit>
void with_codec(const PackedWeight& weight, Visit visit) {
  switch (weight.encoding) {
    case Encoding::kPlain:
      return visit(PlainCodec());
    case Encoding::kFp8:
      return weight.has_short_scales ? visit(ShortFp8Codec()) : visit(Fp8Codec());
    case Encoding::kFp4:
      return visit(Fp4Codec());
    case Encoding::kInt4:
      return visit(Int4Codec());
  }
}

}  // namespace inphase::kernels
