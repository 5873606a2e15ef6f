#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace inphase::kernels {

struct MapDimension {
  int64_t size;
  int64_t stride;  // in bytes
  int box;
};

/// A tensor map over bytes, innermost dimension first. A box's rows are 128 bytes, and arrive
/// swizzled. What lies outside the tensor reads as zeros.
CUtensorMap make_byte_map(const void* data, std::initializer_list<MapDimension> dimensions);

}  // namespace inphase::kernels
