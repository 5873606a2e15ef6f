#pragma once

#include "models/model.h"
#include "sample/sequence.h"

// Guesses at each sequence's next tokens.
namespace inphase {

/// What followed the latest earlier place where the last few tokens stood, if they did.
Tokens look_up_draft(const Tokens& history, int64_t count);

/// Fills `drafts` with the MTP head's likeliest tokens, each fed back for the next.
void predict_drafts(const Model& model, const Cache& cache, const std::vector<Sequence*>& sequences,
                    std::vector<Tokens>& drafts);

}  // namespace inphase
