#pragma once

#include "models/model.h"
#include "sample/sequence.h"

// Guesses at each sequence's next tokens. `counts` has the most for each.
namespace inphase {

/// What followed the latest earlier place where the last few tokens stood, if they did.
Tokens look_up_draft(const Tokens& history, int64_t count);

/// The MTP head's likeliest tokens, each fed back for the next.
std::vector<Tokens> predict_drafts(const Model& model, const Cache& cache,
                                   const std::vector<Sequence*>& sequences,
                                   const std::vector<int64_t>& counts);

}  // namespace inphase
