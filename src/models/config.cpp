#include "models/config.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "models/family.h"

namespace inphase {
namespace {

// Far above any real model, and low enough that the product of two sizes cannot overflow.
constexpr double kMaxSize = 1 << 24;
constexpr double kMaxNumber = 1e30;  // it fits a float
constexpr int64_t kMaxLayers = 4096;

bool is_whole(const Json& value, double least) {
  if (!value.is_number()) {
    return false;
  }
  const auto number = value.get<double>();
  return number == std::floor(number) && number >= least && number <= kMaxSize;
}

std::string published_dtype(const ConfigFields& top, const ConfigFields& text) {
  for (const ConfigFields* fields : {&text, &top}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (fields->has(key)) {
        return fields->text(key);
      }
    }
  }
  return "float32";
}

Tokens read_eos_ids(const Path& folder, std::vector<ConfigFields> sources) {
  const Path generation = folder / "generation_config.json";
  if (std::filesystem::exists(generation)) {
    sources.emplace_back(read_json_object(generation), generation.string());
  }
  Tokens ids;
  for (const ConfigFields& source : sources) {
    for (const int32_t id : source.token_ids("eos_token_id")) {
      if (std::ranges::find(ids, id) == ids.end()) {
        ids.push_back(id);
      }
    }
  }
  return ids;
}

}  // namespace

bool ConfigFields::has(const std::string& key) const {
  return values_.contains(key) && !values_[key].is_null();
}

std::vector<std::string> ConfigFields::keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : values_.items()) {
    keys.push_back(key);
  }
  return keys;
}

ConfigFields ConfigFields::with_defaults(const Json& defaults) const {
  Json values = defaults;
  values.update(values_);
  return {std::move(values), source_};
}

void ConfigFields::reject(const std::string& key, const std::string& expected) const {
  require(has(key), source_, " lacks '", key, "', which must be ", expected);
  refuse(source_, ": '", key, "' must be ", expected, ", but is ",
         values_[key].dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 200));
}

int64_t ConfigFields::size(const std::string& key, std::optional<int64_t> fallback) const {
  if (!has(key) && fallback) {
    return *fallback;
  }
  if (!has(key) || !is_whole(values_[key], 1)) {
    reject(key, "a whole number from 1 to 16777216");
  }
  return values_[key].get<int64_t>();
}

int64_t ConfigFields::count(const std::string& key, int64_t fallback) const {
  if (has(key) && !is_whole(values_[key], 0)) {
    reject(key, "a whole number from 0 to 16777216");
  }
  return has(key) ? values_[key].get<int64_t>() : fallback;
}

std::vector<int64_t> ConfigFields::counts(const std::string& key) const {
  if (!has(key)) {
    return {};
  }
  const Json& list = values_[key];
  const auto is_count = [](const Json& value) { return is_whole(value, 0); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    reject(key, "a list of whole numbers");
  }
  return list.get<std::vector<int64_t>>();
}

bool ConfigFields::differs(const std::string& key, const Json& value) const {
  return has(key) && values_[key] != value;
}

void ConfigFields::expect(const std::string& key, const Json& supported) const {
  if (differs(key, supported)) {
    reject(key, supported.dump() + ", the only supported value");
  }
}

double ConfigFields::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) {
    return *fallback;
  }
  if (!has(key) || !values_[key].is_number() || values_[key] <= 0 || values_[key] > kMaxNumber) {
    reject(key, "a positive number up to 1e30");
  }
  return values_[key].get<double>();
}

bool ConfigFields::flag(const std::string& key, bool fallback) const {
  if (has(key) && !values_[key].is_boolean()) {
    reject(key, "true or false");
  }
  return has(key) ? values_[key].get<bool>() : fallback;
}

std::string ConfigFields::text(const std::string& key,
                               const std::optional<std::string>& fallback) const {
  if (!has(key) && fallback) {
    return *fallback;
  }
  if (!has(key) || !values_[key].is_string()) {
    reject(key, "a string");
  }
  return values_[key].get<std::string>();
}

std::vector<std::string> ConfigFields::texts(const std::string& key) const {
  if (!has(key) || !values_[key].is_array() ||
      !std::all_of(values_[key].begin(), values_[key].end(), std::mem_fn(&Json::is_string))) {
    reject(key, "a list of strings");
  }
  return values_[key].get<std::vector<std::string>>();
}

Tokens ConfigFields::token_ids(const std::string& key) const {
  Tokens ids;
  if (has(key)) {
    // Iterating over a single value visits that value.
    for (const Json& id : values_[key]) {
      if (!is_whole(id, 0)) {
        reject(key, "a token id or a list of them");
      }
      ids.push_back(id.get<int32_t>());
    }
  }
  return ids;
}

std::optional<int64_t> ConfigFields::whole_if_any(const std::string& key) const {
  const bool is_given = has(key) && is_whole(values_[key], 0);
  return is_given ? std::optional(values_[key].get<int64_t>()) : std::nullopt;
}

ConfigFields ConfigFields::object(const std::string& key) const {
  if (has(key) && !values_[key].is_object()) {
    reject(key, "an object");
  }
  return {has(key) ? values_[key] : Json::object(), source_ + " (" + key + ")"};
}

ModelConfig ModelConfig::read(const Path& folder) {
  require(std::filesystem::is_directory(folder), "the model folder ", folder.string(),
          " does not exist");
  const Path path = folder / "config.json";
  const ConfigFields top(read_json_object(path), path.string());
  const bool nested = top.has("text_config");
  // Report an unsupported model type first, before the keys that its config may lack.
  const Family family = find_family(top.text("model_type"), path.string());
  const ConfigFields text =
      (nested ? top.object("text_config") : top).with_defaults(Json::parse(family.defaults));
  ModelConfig config = {
      .model_type = top.text("model_type"),
      .text = text,
      .nested = nested,
      .vocab_size = text.size("vocab_size"),
      .hidden_width = text.size("hidden_size"),
      .layers = text.size("num_hidden_layers"),
      .max_positions = text.size("max_position_embeddings", 32768),
      .tied_head = top.flag("tie_word_embeddings", text.flag("tie_word_embeddings", false)),
      .published_dtype = inphase::published_dtype(top, text),
      .eos_ids = read_eos_ids(folder, {text, top}),
      .pad_id = text.whole_if_any("pad_token_id"),
      .quantisation = (top.has("quantization_config") ? top : text).object("quantization_config"),
      .vision = top.object("vision_config"),
  };
  config.has_score_head = top.has("architectures") &&
                          std::ranges::any_of(top.texts("architectures"), [](const auto& name) {
                            return name.ends_with("ForSequenceClassification");
                          });
  if (config.layers > kMaxLayers) {
    text.reject("num_hidden_layers", c10::str("at most ", kMaxLayers));
  }
  return config;
}

}  // namespace inphase
