#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>

namespace inphase {

/// A file, row or option is unusable. The message is shown to the user as it is.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A stop request ended a call before it had a result.
class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("interrupted") {}
};

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... message) {
  throw InputError(c10::str(message...));
}

template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) {
    refuse(message...);
  }
}

}  // namespace inphase
