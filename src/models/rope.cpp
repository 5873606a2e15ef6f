#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"

namespace inphase {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// Slows a frequency down by `factor`, wholly when `share` is 1 and not at all when it is 0.
float stretch(float frequency, double factor, double share) {
  const double bounded = std::clamp(share, 0.0, 1.0);
  return static_cast<float>(frequency * (1 - bounded + bounded / factor));
}

void apply_llama3(const ConfigFields& fields, double trained_positions, Rope& rope) {
  const double factor = fields.number("factor");
  const double few_turns = fields.number("low_freq_factor");
  const double many_turns = fields.number("high_freq_factor");
  if (many_turns <= few_turns) {
    fields.reject("high_freq_factor", "above low_freq_factor");
  }
  for (float& frequency : rope.frequencies) {
    const double turns = trained_positions * frequency / kTurn;
    frequency = stretch(frequency, factor, (many_turns - turns) / (many_turns - few_turns));
  }
}

void apply_yarn(const ConfigFields& fields, double trained_positions, double positions,
                double theta, Rope& rope) {
  const double factor = fields.number("factor", positions / trained_positions);
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(trained_positions / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_that_turns(fields.number("beta_fast", 32));
  double last = pair_that_turns(fields.number("beta_slow", 1));
  if (fields.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    const double share = (static_cast<double>(pair) - first) / ramp;
    rope.frequencies[pair] = stretch(rope.frequencies[pair], factor, share);
  }

  const auto gain = [&](double weight) { return yarn_gain(factor, weight); };
  const double magnitude =
      fields.has("mscale") && fields.has("mscale_all_dim")
          ? gain(fields.number("mscale")) / gain(fields.number("mscale_all_dim"))
          : gain(1);
  rope.magnitude = static_cast<float>(fields.number("attention_factor", magnitude));
}

/// Looks a number up in `fields`, then in `rope_parameters`, then in the config itself.
double rope_number(const ModelConfig& config, const ConfigFields& fields, const char* key,
                   double fallback) {
  const ConfigFields& text = config.text;
  return fields.number(key, text.object("rope_parameters").number(key, text.number(key, fallback)));
}

}  // namespace

double yarn_gain(double factor, double weight) {
  return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
}

ConfigFields rope_fields(const ModelConfig& config) {
  return config.text.object(config.text.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

Rope read_rope(const ModelConfig& config, int64_t head_width, double default_share) {
  const ConfigFields& text = config.text;
  const ConfigFields fields = rope_fields(config);
  const double theta = rope_number(config, fields, "rope_theta", 10000);
  const double share = rope_number(config, fields, "partial_rotary_factor", default_share);
  const auto columns = static_cast<int64_t>(static_cast<double>(head_width) * std::min(share, 2.0));
  require(columns >= 2 && columns <= head_width && columns % 2 == 0, text.source(),
          ": RoPE must rotate an even number of a head's ", head_width, " columns, but ",
          "partial_rotary_factor ", share, " gives ", columns);
  return make_rope(config, fields, theta, columns);
}

Rope make_rope(const ModelConfig& config, const ConfigFields& fields, double theta,
               int64_t columns) {
  Rope rope;
  for (int64_t column = 0; column < columns; column += 2) {
    const float exponent = static_cast<float>(column) / static_cast<float>(columns);
    rope.frequencies.push_back(1.0F / std::pow(static_cast<float>(theta), exponent));
  }

  const auto positions = static_cast<double>(config.max_positions);
  const double trained_positions =
      rope_number(config, fields, "original_max_position_embeddings", positions);
  const std::string kind = fields.text("rope_type", fields.text("type", "default"));
  if (kind == "linear") {
    for (float& frequency : rope.frequencies) {
      frequency = stretch(frequency, fields.number("factor"), 1);
    }
  } else if (kind == "llama3") {
    apply_llama3(fields, trained_positions, rope);
  } else if (kind == "yarn") {
    apply_yarn(fields, trained_positions, positions, theta, rope);
  } else {
    require(kind == "default", fields.source(), ": RoPE of type '", kind,
            "' is not supported; the supported types are default, linear, llama3 and yarn");
  }
  return rope;
}

}  // namespace inphase
