#pragma once

#include <optional>
#include <string>

#include "core/files.h"
#include "core/types.h"

namespace inphase {

/// Typed access to one object of a config.json, with errors that name the file and the key.
/// A null counts as absent, and a key without a fallback is required.
class ConfigFields {
 public:
  ConfigFields(Json values, std::string source)
      : values_(std::move(values)), source_(std::move(source)) {}

  const std::string& source() const { return source_; }
  bool has(const std::string& key) const;
  bool is_text(const std::string& key) const { return has(key) && values_[key].is_string(); }
  std::vector<std::string> keys() const;

  /// With each key of `defaults` that is missing here. A null stays.
  ConfigFields with_defaults(const Json& defaults) const;

  /// A positive whole number.
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;
  /// A non-negative whole number.
  int64_t count(const std::string& key, int64_t fallback) const;
  /// A list of non-negative whole numbers; empty if absent.
  std::vector<int64_t> counts(const std::string& key) const;
  /// A positive number.
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  std::vector<std::string> texts(const std::string& key) const;
  /// One token id or a list of them; empty if absent.
  Tokens token_ids(const std::string& key) const;

  /// Nothing for any other value, such as the -1 by which old configs say "no token".
  std::optional<int64_t> whole_if_any(const std::string& key) const;

  /// Empty if absent.
  ConfigFields object(const std::string& key) const;

  /// Whether the key is present with a value other than `value`.
  bool differs(const std::string& key, const Json& value) const;

  /// Refuses any value but the one that is supported.
  void expect(const std::string& key, const Json& supported) const;

  [[noreturn]] void reject(const std::string& key, const std::string& expected) const;

 private:
  Json values_ = Json::object();
  std::string source_;
};

/// What every family's config.json says in the same way.
struct ModelConfig {
  static ModelConfig read(const Path& folder);

  std::string model_type;
  ConfigFields text;  // the language model's fields, wherever they are nested
  bool nested;
  int64_t vocab_size;
  int64_t hidden_width;
  int64_t layers;
  int64_t max_positions;
  bool tied_head;
  std::string published_dtype;
  Tokens eos_ids;
  std::optional<int64_t> pad_id;
  ConfigFields quantisation;    // of the stored weights; empty if they are not quantised
  ConfigFields vision;          // the vision tower's fields; empty if there is none
  bool has_score_head = false;  // a reward model: transformers' class for sequence classification
};

}  // namespace inphase
