#pragma once

#include <string>

#include "core/types.h"

namespace inphase {

/// Strings that end a reply. They may begin and end within a token.
struct StopTexts {
  std::vector<std::string> texts;
  std::vector<std::string> token_bytes;  // by id; an id beyond them has no text

  /// Whether the reply's last token completes one of the texts.
  bool ends(const Tokens& reply) const;
};

}  // namespace inphase
