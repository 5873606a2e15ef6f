#pragma once

#include <map>

#include "core/grammar.h"
#include "core/image.h"
#include "ops/logits.h"
#include "sample/stop_texts.h"

namespace inphase {

class AdapterSlots;

struct Reply {
  Tokens tokens;                // the stop token, if any, is the last
  std::vector<float> logprobs;  // under the distribution that was sampled
  bool truncated = false;       // it ran into its length limit

  /// On request, [tokens, layers, experts per token]: the experts that each token of the prompt and
  /// the reply went to, but for the last.
  std::vector<int16_t> routes;

  bool ended = false;  // else it was set aside, and can be carried on

  // Tokens that speculative decoding guessed, and those of them that were right.
  int64_t drafted = 0;
  int64_t accepted = 0;

  std::string failure;  // why its grammar could not go on, which ends it and makes it unusable
};

/// The likeliest tokens in one place, each with its log-probability.
using Alternatives = std::vector<std::pair<int32_t, float>>;

/// What a request changes in the logits before each draw, and what it asks to see of them.
struct Steering {
  std::map<int32_t, float> logit_bias;
  float repetition_penalty = 1;  // scales the logits of the prompt's and the reply's tokens down
  float frequency_penalty = 0;   // is subtracted for each time that a token is in the reply
  float presence_penalty = 0;    // is subtracted once
  float min_p = 0;               // applied before top-k and top-p
  int64_t top_logprobs = 0;      // how many alternatives to keep for each token

  bool has_penalties() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }
};

/// A prompt's replies from the last time that it was sampled.
struct EarlierReplies {
  int64_t longest = 0;
  std::vector<Tokens> tokens;  // perhaps not of all
};

struct Prompt {
  Tokens tokens;
  int64_t max_new_tokens = 0;  // 0 leaves it to the options
  std::vector<Reply> begun;    // none, or one for each member of the group; not all have ended

  /// On request, the tokens after this one are scored, at temperature 1.
  std::optional<int64_t> score_from;

  Images images;
  std::string grammar;  // that its replies follow; empty leaves them free

  // If it is answered with one of many adapters:
  int32_t adapter_slot = -1;
  int64_t adapter_id = 0;

  // These only bear on speed.
  std::shared_ptr<const EarlierReplies> earlier;
  std::optional<int64_t> episode;  // whose earlier prompts this one supersedes in the prefix cache
};

/// With the seed, this decides a turn's draws, so the order in which turns come does not.
struct TurnId {
  int64_t episode = 0;
  int64_t number = 0;  // among the episode's requests
};

/// One request of an episode.
struct Turn {
  TurnId id;
  Prompt prompt;
};

struct Answer {
  TurnId id;
  Reply reply;
};

struct Speculation {
  enum class Method { kNone, kLookup, kMtp };

  Method method = Method::kNone;
  int64_t draft_tokens = 3;
  int64_t batch = 0;  // it is used on batches up to this size; 0: on those where it is timed to win
  bool is_optional = false;  // then it is used only where it needs no backups and excludes nothing
  bool rolls_back = true;    // whether a wrong guess is undone from a backup of the state

  bool is_on() const { return method != Method::kNone; }
  int64_t most_rows() const { return !is_on() ? 0 : batch > 0 ? batch : 64; }

  /// The slots that it needs beside those of so many sequences.
  int64_t backup_slots(int64_t sequences) const {
    return rolls_back ? std::min(sequences, most_rows()) : method == Method::kMtp ? 1 : 0;
  }
  bool operator==(const Speculation&) const = default;
};

struct SamplingOptions {
  int64_t max_new_tokens = 64;
  int64_t group_size = 1;  // replies for each prompt
  ops::Distribution distribution;
  Tokens stop_tokens;
  uint64_t seed = 0;
  int64_t first_prompt = 0;  // the prompts' place among all ranks', which their draws depend on

  // These change speed and memory, and not the replies beyond rounding.
  int64_t max_sequences = 256;    // decoded at once
  int64_t prefill_tokens = 8192;  // in one forward pass
  int64_t cache_bytes = 0;        // 0 takes what is needed, up to most of the free memory
  bool graphs = true;
  Speculation speculation;

  bool keep_routes = false;
  const AdapterSlots* adapters = nullptr;       // those that prompts refer to
  std::shared_ptr<const StopTexts> stop_texts;  // may be null
  std::shared_ptr<const Grammars> grammars;     // may be null unless a prompt has a grammar
  std::shared_ptr<const Steering> steering;     // may be null; the trainer cannot score with it

  /// The prompts whose replies are likely to be longest start first, so that they do not end alone.
  bool longest_first = true;

  int64_t reply_limit(const Prompt& prompt) const {
    return prompt.max_new_tokens > 0 ? prompt.max_new_tokens : max_new_tokens;
  }
};

}  // namespace inphase
