#pragma once

#include "sample/draft_vocabulary.h"

// Draft tokens for speculative decoding.
namespace inphase {

/// A placeholder in a draft, for a token that the MTP head will predict.
inline constexpr int32_t kLeftToHead = -1;

/// Updates the n-grams of the sequences' jobs: those of the prompt, of its earlier replies, and of
/// all its replies so far. A backlog is spread over calls, so that none holds up a step for long.
void count_ngrams(const std::vector<Sequence*>& sequences);

/// After a plain step, scores the guesses that the n-grams would have made, and then updates them.
void rehearse_drafts(const std::vector<Sequence*>& sequences, int64_t draft_tokens);

/// Drafts up to `count` tokens from the job's n-grams. With `has_head`, only long contexts are
/// used, and the draft is padded with kLeftToHead.
Tokens look_up_draft(const Sequence& sequence, int64_t count, bool has_head);

/// Replaces each kLeftToHead with the head's likeliest token. Every guess is fed back for the next.
void predict_drafts(const Model& model, const Cache& cache, const DraftVocabulary& vocabulary,
                    const std::vector<Sequence*>& sequences, std::vector<Tokens>& drafts);

}  // namespace inphase
