#pragma once

#include <limits>

namespace inphase::kernels {

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();

/// A gated linear unit: g * sigmoid(slope * g + cubic * g^3) * (u + up_offset), where the gate g is
/// clamped to at most `limit`, and u to [-limit, limit]. The defaults make it SwiGLU.
struct Glu {
  float limit = kNoLimit;
  float slope = 1;
  float cubic = 0;
  float up_offset = 0;
  bool interleaved = false;  // gate and up take turns in a row; otherwise all gates come first

  bool operator==(const Glu&) const = default;
  bool is_swiglu() const { return *this == Glu(); }
};

/// With the tanh approximation of GELU, as 1 + tanh(x) = 2 sigmoid(2x).
inline constexpr Glu kGeGlu = {.slope = 1.5957691216F, .cubic = 1.5957691216F * 0.044715F};

}  // namespace inphase::kernels
