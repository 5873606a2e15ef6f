#pragma once

#include "kernels/common.cuh"

// One warp's tensor-core instructions. A register holds two adjacent bfloat16 values of an 8x8
// matrix: those in row lane / 4, from column 2 * (lane % 4).
namespace inphase::kernels {

/// c [16 x 8] += a [16 x 16] * b [16 x 8].
__device__ inline void mma_16x8x16(float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_16x8x8_tf32(float* c, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

/// c [16 x 8] += a [16 x 8] * b' [8 x 8] in nearly float32 precision, from three TF32 MMAs. a
/// is laid out like c, and b holds two adjacent values of the row lane / 4.
__device__ inline void mma_16x8x8_precise(float* c, const float* a, float2 b) {
  const auto high = [](float x) { return __float_as_uint(x) & 0xffffe000U; };
  const auto low = [&](float x) { return __float_as_uint(x - __uint_as_float(high(x))); };
  const auto add = [&](auto part_of_a, auto part_of_b) {
    mma_16x8x8_tf32(c, {part_of_a(a[0]), part_of_a(a[2]), part_of_a(a[1]), part_of_a(a[3])},
                    {part_of_b(b.x), part_of_b(b.y)});
  };
  add(low, high);
  add(high, low);
  add(high, high);
}

__device__ inline uint32_t transpose_8x8(uint32_t matrix) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Loads four 8x8 matrices from shared memory. Lane i points at row i % 8 of matrix i / 8.
template <bool kTranspose>
__device__ void load_8x8s(uint32_t* matrices, const Bf16* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// The inverse of `load_8x8s<false>`, on Hopper and later.
__device__ inline void store_8x8s(Bf16* row, const uint32_t* matrices) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
      : "memory");
}

/// The inverse of `load_8x8s<true>`, on Hopper and later.
__device__ inline void store_8x8s_transposed(Bf16* row, const uint32_t* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

}  // namespace inphase::kernels
