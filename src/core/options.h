#pragma once

#include <map>
#include <optional>

#include "core/error.h"
#include "core/files.h"

namespace inphase {

/// A job's options, by the names of `inphase train`. Their types, ranges and defaults are declared
/// in python/inphase/config, so here every one must be given.
class Options {
 public:
  explicit Options(Json values) : values_(std::move(values)) {}

  /// False for an unset option. For a user's function, this is the only query that works.
  bool is_set(const char* name) const { return !at(name).is_null(); }

  template <typename T>
  T get(const char* name) const {
    return at(name).get<T>();
  }

  template <typename T>
  std::optional<T> get_if_set(const char* name) const {
    return is_set(name) ? std::optional(get<T>(name)) : std::nullopt;
  }

  double number(const char* name) const { return get<double>(name); }
  int64_t integer(const char* name) const { return get<int64_t>(name); }
  bool flag(const char* name) const { return get<bool>(name); }
  std::string text(const char* name) const { return get<std::string>(name); }

  template <typename T>
  T choose(const char* name, const std::map<std::string, T>& choices) const {
    require(choices.contains(text(name)), "unknown ", name, " '", text(name), "'");
    return choices.at(text(name));
  }

 private:
  const Json& at(const char* name) const {
    require(values_.contains(name), "the option ", name, " is missing");
    return values_.at(name);
  }

  Json values_;
};

}  // namespace inphase
