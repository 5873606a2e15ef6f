#pragma once

#include "core/types.h"

namespace inphase::ops {

/// The logit of a token that is ruled out. It is finite, so that its zero probability times it is
/// not NaN, and a power of two, so that scaling it by a temperature is exact.
inline constexpr double kBannedLogit = -0x1p20;

/// The tokens that each row of some logits may take. Rows share masks, since a grammar has few.
struct TokenMasks {
  Tensor bits;     // uint8 [masks, bytes] on the host, as `Grammars::advance` gives them
  Tensor of_rows;  // int64 [rows] on the host: each row's mask, or -1 if it may take any token

  bool defined() const { return bits.defined(); }

  /// Overwrites the banned logits, of the rows from `first_row` and the tokens from `first_token`.
  /// A token beyond the masks' width is banned. Does nothing if there are no masks.
  void apply(const Tensor& logits, int64_t first_row = 0, int64_t first_token = 0) const;
};

}  // namespace inphase::ops
