#pragma once

#include <unordered_map>

#include "core/random.h"
#include "sample/ngram_index.h"
#include "sample/request.h"

namespace inphase {

struct Job;

/// The share of a sequence's recent tokens that speculation got, or would have got, without a step
/// of their own.
class HitRate {
 public:
  void note(bool is_hit) {
    hits_ = hits_ * kDecay + (is_hit ? 1 : 0);
    tokens_ = tokens_ * kDecay + 1;
    streak_ = is_hit ? streak_ + 1 : 0;
  }

  /// With few tokens to go by, it is close to `usual`.
  double rate(double usual) const {
    return (hits_ + kUsualTokens * usual) / (tokens_ + kUsualTokens);
  }
  int64_t streak() const { return streak_; }

 private:
  static constexpr double kDecay = 1 - 1.0 / 128;
  static constexpr double kUsualTokens = 32;

  double hits_ = 0;
  double tokens_ = 0;
  int64_t streak_ = 0;
};

/// What penalties and biases need to know of one token.
struct Occurrence {
  int32_t in_reply = 0;
  bool is_in_prompt = false;
  float bias = 0;
};

/// One reply that is being generated.
struct Sequence {
  Job* job;
  int64_t limit;
  RandomKey random;
  Reply reply;

  /// Tokens whose steps were launched: one more than the reply has while a step is in flight.
  int64_t issued = 0;
  int64_t counted = 0;  // tokens of the reply that its job's n-grams include
  HitRate hits;

  // If its job is steered:
  Matcher matcher;
  int64_t matched = 0;  // tokens of the reply that the matcher has seen
  std::unordered_map<int32_t, Occurrence> occurrences;
  int64_t penalised = 0;                   // tokens of the reply that those include
  std::vector<Alternatives> alternatives;  // for its latest tokens, until they are reported

  // While it runs:
  int32_t slot = -1;
  std::vector<int32_t> pages;
  int64_t prefilled = 0;       // tokens that are cached so far
  int32_t prefix_slot = -1;    // holds the recurrent state at the end of the prefix-cache hit
  int64_t latest_prefix = -1;  // its latest prefix-cache entry made during decode
  int64_t lag = 0;             // tokens before `position` that the slot's state has yet to see
  int64_t unread_by_head = 0;  // the same for the MTP head's cache, after plain steps
  bool is_outdated = false;    // its KV cache was computed with older weights

  /// The position of the token that the next decode step reads; all before it are cached.
  int64_t position() const { return prompt_length() + issued - 1; }
  int64_t last_position() const { return prompt_length() + limit - 2; }
  int64_t prompt_length() const;

  /// A range of the prompt followed by the reply.
  Tokens tokens(int64_t begin, int64_t end) const;
  int32_t latest_token() const { return tokens(position(), position() + 1).front(); }

  /// The uniform random number for the token `ahead` positions after the next one.
  float uniform(int64_t ahead = 0) const { return random.with(issued + ahead).uniform(); }
};

/// A prompt with its group of replies.
struct Job {
  int64_t id;
  Prompt prompt;
  ops::Distribution distribution;
  Tokens stop_tokens;
  std::shared_ptr<const StopTexts> stop_texts;
  std::shared_ptr<const Grammars> grammars;
  std::shared_ptr<const Steering> steering;
  std::vector<Sequence> members;
  std::vector<float> prompt_logprobs;
  std::vector<Alternatives> prompt_alternatives;
  int64_t reused_tokens = 0;         // of the prompt, from the prefix cache
  std::optional<NgramIndex> ngrams;  // from its first step in a small batch to its end
  int64_t counted = 0;               // tokens of the prompt and its earlier replies in those

  bool is_steered() const { return steering || !prompt.grammar.empty(); }
  int64_t top_logprobs() const { return steering ? steering->top_logprobs : 0; }
  bool has_ended() const { return std::ranges::all_of(members, &Reply::ended, &Sequence::reply); }

  /// The next prompt position to score, or INT32_MAX if none is left.
  int64_t next_row_to_score() const {
    const int64_t row = prompt.score_from.value_or(INT32_MAX) + std::ssize(prompt_logprobs);
    return row < std::ssize(prompt.tokens) - 1 ? row : INT32_MAX;
  }
};

inline int64_t Sequence::prompt_length() const {
  return std::ssize(job->prompt.tokens);
}

inline Tokens Sequence::tokens(int64_t begin, int64_t end) const {
  const int64_t cut = prompt_length();
  Tokens part(job->prompt.tokens.begin() + std::min(begin, cut),
              job->prompt.tokens.begin() + std::min(end, cut));
  part.insert(part.end(), reply.tokens.begin() + std::max<int64_t>(begin - cut, 0),
              reply.tokens.begin() + std::max<int64_t>(end - cut, 0));
  return part;
}

/// Sequences with the same tokens so far, which start from one prefill into the first one's cache.
using Siblings = std::vector<Sequence*>;

}  // namespace inphase
