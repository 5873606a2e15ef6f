#pragma once

#include <cstdint>
#include <string_view>

namespace inphase {

/// Counter-based randomness: a value depends only on the path of keys that leads to it, so neither
/// batching nor resuming can change it.
class RandomKey {
 public:
  explicit RandomKey(uint64_t seed) : bits_(mix(seed)) {}

  RandomKey with(uint64_t counter) const { return RandomKey(bits_ ^ mix(~counter)); }

  RandomKey with(std::string_view name) const {
    RandomKey key = *this;
    for (const char letter : name) {
      key = key.with(static_cast<uint64_t>(static_cast<unsigned char>(letter)));
    }
    return key;
  }

  uint64_t bits() const { return bits_; }

  /// Uniform in [0, 1).
  float uniform() const { return static_cast<float>(bits_ >> 40) * 0x1p-24F; }

 private:
  /// SplitMix64's output function.
  static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15ULL;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  }

  uint64_t bits_;
};

}  // namespace inphase
