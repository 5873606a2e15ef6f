#include "sample/stop_texts.h"

#include <algorithm>

namespace inphase {

bool StopTexts::ends(const Tokens& reply) const {
  const auto bytes_of = [&](int32_t token) {
    return token < std::ssize(token_bytes) ? std::string_view(token_bytes[token]) : "";
  };
  return std::ranges::any_of(texts, [&](const std::string& text) {
    std::string tail(bytes_of(reply.back()));
    const size_t needed = tail.size() + text.size() - 1;
    for (auto token = reply.rbegin() + 1; token != reply.rend() && tail.size() < needed; ++token) {
      tail.insert(0, bytes_of(*token));
    }
    return tail.find(text, tail.size() - std::min(needed, tail.size())) != std::string::npos;
  });
}

}  // namespace inphase
