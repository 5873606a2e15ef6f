#pragma once

#include "sample/draft_vocabulary.h"

// Guesses at each sequence's next tokens.
namespace inphase {

/// Stands in a draft for a token that the MTP head is yet to guess.
inline constexpr int32_t kLeftToHead = -1;

/// Brings the job's n-grams up to date. They are those of its prompt, of the prompt's earlier
/// replies, and of all its replies so far.
void count_ngrams(Job& job);

/// Up to `count` guesses from the n-grams of the sequence's job. Beside the MTP head only the
/// longest contexts count, and the draft is filled up with kLeftToHead.
Tokens look_up_draft(const Sequence& sequence, int64_t count, bool has_head);

/// Replaces each kLeftToHead with the head's likeliest token. Every guess is fed back for the next.
void predict_drafts(const Model& model, const Cache& cache, const DraftVocabulary& vocabulary,
                    const std::vector<Sequence*>& sequences, std::vector<Tokens>& drafts);

}  // namespace inphase
