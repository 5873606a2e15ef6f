#pragma once

#include <memory>
#include <string>

#include "core/types.h"

// Structured output. To the engine a grammar is only a string: whoever owns the tokenizer says
// which tokens it allows, both when they are sampled and again when they are trained on.
namespace inphase {

/// A run of tokens that were sampled under a grammar, from that grammar's start.
struct Constraint {
  int64_t first_token = 0;
  int64_t tokens = 0;
  std::string grammar;
};

/// How far one text has come through its grammar.
struct Matcher {
  std::string grammar;
  std::shared_ptr<void> state;  // belongs to `Grammars`, which makes it on first use
  std::string failure;          // why it cannot go on, as with a grammar that is too complex
};

class Grammars {
 public:
  virtual ~Grammars() = default;

  struct Move {
    Matcher* matcher;
    Tokens tokens;  // those that it has yet to see
  };

  /// Feeds each matcher its tokens. Returns uint8 [moves, bytes] on the host, with a bit set for
  /// each token that may come next. Token 0 is the first byte's lowest bit.
  virtual Tensor advance(const std::vector<Move>& moves) const = 0;
};

}  // namespace inphase
