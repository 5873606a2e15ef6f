#pragma once

#include <cstdint>

namespace inphase::kernels {

/// How a weight's values are stored. Two codes of four bits share a byte, the low nibble first.
enum class Encoding : uint8_t {
  kPlain,
  kFp8,   // E4M3
  kFp4,   // E2M1
  kInt4,  // the level plus 8
};

}  // namespace inphase::kernels
