#pragma once

#include "sample/draw.h"

// Draws whose logits are changed first: by grammars, penalties, biases and min-p. Some of these
// depend on the latest token, so a step that has any waits for the one before it.
namespace inphase {

inline bool has_steered(const std::vector<Sequence*>& sequences) {
  return std::ranges::any_of(sequences, [](const Sequence* own) { return own->job->is_steered(); });
}

/// A token for each row of `hidden`, whose first rows are the sequences'. Each reply gets its
/// alternatives, or the failure of its grammar. No step may be in flight. A pipeline's earlier
/// stages have no `hidden` and draw nothing, but must call it to learn of failures.
ops::SampledTokens draw_steered(const Model& model, const Tensor& hidden, const Tensor& uniforms,
                                const std::vector<Sequence*>& sequences);

/// For each row of `hidden`, the `count` likeliest tokens at temperature 1.
std::vector<Alternatives> likeliest_tokens(const Model& model, const Tensor& hidden, int64_t count);

}  // namespace inphase
