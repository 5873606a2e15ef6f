#pragma once

#include "models/config.h"

namespace inphase {

struct Rope {
  std::vector<float> frequencies;  // radians per position, for each pair of columns that rotates
  float magnitude = 1.0F;
};

/// Reads either spelling (`rope_parameters`, or `rope_theta` and `rope_scaling`) of plain, linear,
/// Llama 3 or YaRN rotary embeddings. `default_share` is the part of a head that rotates.
Rope read_rope(const ModelConfig& config, int64_t head_width, double default_share);

/// A RoPE over `columns` columns, with the scaling that `fields` describe.
Rope make_rope(const ModelConfig& config, const ConfigFields& fields, double theta,
               int64_t columns);

/// The object in which a config describes its RoPE's scaling.
ConfigFields rope_fields(const ModelConfig& config);

/// YaRN's mscale: the attention scaling that compensates for extending the context by `factor`.
double yarn_gain(double factor, double weight);

}  // namespace inphase
