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

/// A TMA tensor map over bytes, innermost dimension first. Box rows are 128 bytes, and swizzled.
/// Out-of-bounds elements read as zero.
CUtensorMap make_byte_map(const void* data, std::initializer_list<MapDimension> dimensions);

}  // namespace inphase::kernels
