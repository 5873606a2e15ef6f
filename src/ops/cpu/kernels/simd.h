#pragma once

#include <cstddef>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "ops/cpu/kernels/jobs.h"

// SIMD vectors for the instruction set that this file is compiled for. A row's tail uses the same
// arithmetic in a padded vector, and the compiler may not contract into FMAs, so an element's value
// never depends on its position.
//
// The linker keeps just one copy of an inline function. Hence each instruction set has a namespace
// of its own, and kernels use no containers or algorithms of the standard library.
namespace inphase::ops::cpu {
inline namespace INPHASE_ISA {

inline constexpr Isa kIsa = Isa::INPHASE_ISA;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

#if defined(__AVX512F__)
inline constexpr int64_t kLanes = 16;
#elif defined(__AVX2__) && defined(__FMA__)
inline constexpr int64_t kLanes = 8;
#else
inline constexpr int64_t kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneNumbers = std::make_index_sequence<kLanes>;

constexpr int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

constexpr int64_t parts_of(int64_t count, int64_t part) {
  return (count + part - 1) / part;
}

/// Uninitialised memory that only grows.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { delete[] data_; }

  /// Both may reallocate, which discards the contents.
  Vec* vectors(int64_t count) {
    if (count > capacity_) {
      Vec* larger = new Vec[count + capacity_];
      delete[] data_;
      data_ = larger;
      capacity_ += count;
    }
    return data_;
  }
  float* floats(int64_t count) {
    return reinterpret_cast<float*>(vectors(parts_of(count, kLanes)));
  }

 private:
  Vec* data_ = nullptr;
  int64_t capacity_ = 0;
};

inline Vec splat(float x) {
  return x - Vec{};
}

/// Reads at most `count` elements, and pads them.
inline Vec load(const float* from, int64_t count = kLanes, float padding = 0) {
  Vec x = splat(padding);
  if (count >= kLanes) [[likely]] {
    std::memcpy(&x, from, sizeof(x));
    return x;
  }
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(x, (1U << count) - 1, from);
#else
  Vec partial = x;
  std::memcpy(&partial, from, count * sizeof(float));
  return partial;
#endif
}

/// The same from bfloat16.
inline Vec load(const uint16_t* from, int64_t count) {
  const auto widen = [](HalfWords bits) {
    return reinterpret_cast<Vec>(__builtin_convertvector(bits, Words) << 16);
  };
  if (count >= kLanes) [[likely]] {
    HalfWords bits;
    std::memcpy(&bits, from, sizeof(bits));
    return widen(bits);
  }
  HalfWords partial = {};
  std::memcpy(&partial, from, count * sizeof(uint16_t));
  return widen(partial);
}

/// Writes at most `count` elements.
inline void store(float* to, Vec x, int64_t count = kLanes) {
  if (count >= kLanes) [[likely]] {
    std::memcpy(to, &x, sizeof(x));
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1U << count) - 1, x);
#else
  const Vec partial = x;
  std::memcpy(to, &partial, count * sizeof(float));
#endif
}

/// The position of one vector within a row.
struct Columns {
  int64_t first;
  int64_t left;  // the elements from `first` to the row's end

  Vec read(const float* row, float padding = 0) const { return load(row + first, left, padding); }
  void write(float* row, Vec x) const { store(row + first, x, left); }
  void add(float* row, Vec x) const { write(row, read(row) + x); }
};

template <typename Body>
[[gnu::always_inline]] inline void for_columns(int64_t first, int64_t end, const Body& body) {
  for (; first < end; first += kLanes) {
    body(Columns{first, end - first});
  }
}

/// a * b + c, as a fused multiply-add where the processor has one.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

inline Vec square_root(Vec x) {
#pragma GCC unroll 16
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
}

/// The larger in each lane, or `b` where either is not a number.
inline Vec larger(Vec a, Vec b) {
  return a > b ? a : b;
}

/// Within two units in the last place. Results that would be subnormal are zero.
inline Vec exponential(Vec x) {
  const Vec bounded = x > 88.0F ? splat(88.0F) : x;
  // Adding this leaves the nearest integer in the low bits.
  const Vec shifter = splat(0x1.8p23F);
  const Vec shifted = multiply_add(bounded, splat(1.44269504F), shifter);
  const Vec octaves = shifted - shifter;
  // The logarithm of 2 comes in two parts, of which the first multiplies exactly.
  Vec rest = multiply_add(octaves, splat(-0.693359375F), bounded);
  rest = multiply_add(octaves, splat(2.12194440e-4F), rest);

  Vec series = splat(1.0F / 5040);
  series = multiply_add(series, rest, splat(1.0F / 720));
  series = multiply_add(series, rest, splat(1.0F / 120));
  series = multiply_add(series, rest, splat(1.0F / 24));
  series = multiply_add(series, rest, splat(1.0F / 6));
  series = multiply_add(series, rest, splat(0.5F));
  series = multiply_add(series, rest, splat(1.0F));
  series = multiply_add(series, rest, splat(1.0F));
  const auto power = reinterpret_cast<Vec>((reinterpret_cast<Words>(shifted) + 127) << 23);
  return x < -87.0F ? Vec{} : series * power;
}

inline Vec sigmoid(Vec x) {
  return 1.0F / (1.0F + exponential(-x));
}

/// The derivative of SiLU at x, given the sigmoid of x.
inline Vec silu_derivative(Vec x, Vec open) {
  return open * (1.0F + x * (1.0F - open));
}

/// Every second lane of `a` and then of `b`, starting at kFirst.
template <size_t kFirst, size_t... kLane>
Vec alternate_lanes(Vec a, Vec b, std::index_sequence<kLane...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, Words{(2 * kLane + kFirst)...});
#endif
}

inline Vec even_lanes(Vec a, Vec b) {
  return alternate_lanes<0>(a, b, LaneNumbers());
}

inline Vec odd_lanes(Vec a, Vec b) {
  return alternate_lanes<1>(a, b, LaneNumbers());
}

inline float sum_lanes(Vec x) {
#pragma GCC unroll 4
  for (int64_t left = kLanes; left > 1; left /= 2) {
    x = even_lanes(x, x) + odd_lanes(x, x);
  }
  return x[0];
}

/// Lane i of the result is the sum of the lanes of rows[i]. The rows are overwritten.
[[gnu::always_inline]] inline Vec sum_each(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int64_t left = kLanes / 2; left > 0; left /= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < left; ++i) {
      rows[i] = even_lanes(rows[2 * i], rows[2 * i + 1]) + odd_lanes(rows[2 * i], rows[2 * i + 1]);
    }
  }
  return rows[0];
}

[[gnu::always_inline]] inline void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int64_t left = kLanes; left > 1; left /= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = even_lanes(rows[2 * i], rows[2 * i + 1]);
      next[i + kLanes / 2] = odd_lanes(rows[2 * i], rows[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) {
      rows[i] = next[i];
    }
  }
}

inline float dot(const float* a, const float* b, int64_t width) {
  Vec sum = {};
  for_columns(0, width, [&](Columns at) { sum = multiply_add(at.read(a), at.read(b), sum); });
  return sum_lanes(sum);
}

/// Ignores elements that are not numbers.
inline float maximum(const float* row, int64_t width) {
  Vec top = splat(-kInfinity);
  for_columns(0, width, [&](Columns at) { top = larger(at.read(row, -kInfinity), top); });
#pragma GCC unroll 4
  for (int64_t left = kLanes; left > 1; left /= 2) {
    top = larger(even_lanes(top, top), odd_lanes(top, top));
  }
  return top[0];
}

}  // namespace INPHASE_ISA
}  // namespace inphase::ops::cpu
