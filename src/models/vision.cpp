#include "models/vision.h"

#include <cmath>

#include "core/error.h"
#include "models/rope.h"

namespace inphase {
namespace {

/// The attention op turns pair k by the position on axis k mod 3, which is what interleaved
/// sections come to if they are long enough.
void require_interleaved_rope(const ModelConfig& config) {
  const ConfigFields fields = rope_fields(config);
  fields.expect("mrope_interleaved", true);
  const std::vector<int64_t> sections = fields.has("mrope_section")
                                            ? fields.counts("mrope_section")
                                            : std::vector<int64_t>{11, 11, 10};
  const int64_t pairs =
      std::ssize(read_rope(config, config.text.size("head_dim", 256), 0.25).frequencies);
  if (sections.size() != 3 || sections[1] < (pairs + 1) / 3 || sections[2] < pairs / 3) {
    fields.reject("mrope_section", c10::str("an even split in three of RoPE's ", pairs, " pairs"));
  }
}

}  // namespace

bool describes_vision_tower(const ModelConfig& config) {
  return (config.model_type == "qwen3_5" || config.model_type == "qwen3_5_moe") &&
         !config.vision.keys().empty();
}

VisionOptions read_vision(const ModelConfig& config) {
  require(describes_vision_tower(config), "this ", config.model_type,
          " has no vision tower that inphase runs; those of Qwen3.5 do");
  require_interleaved_rope(config);
  const ConfigFields& vision = config.vision;
  vision.expect("hidden_act", "gelu_pytorch_tanh");
  vision.expect("in_channels", 3);
  vision.expect("deepstack_visual_indexes", Json::array());
  vision.expect("out_hidden_size", config.hidden_width);
  const auto small = [&](const char* key, int64_t fallback) {
    constexpr int64_t kMost = 256;
    if (vision.size(key, fallback) > kMost) {
      vision.reject(key, c10::str("at most ", kMost));
    }
    return vision.size(key, fallback);
  };
  const VisionOptions options = {
      .patch = {.side = small("patch_size", 16),
                .merge = small("spatial_merge_size", 2),
                .frames = small("temporal_patch_size", 2)},
      .layers = small("depth", 27),
      .width = vision.size("hidden_size", 1152),
      .heads = vision.size("num_heads", 16),
      .mlp_width = vision.size("intermediate_size", 4304),
      .table_entries = vision.size("num_position_embeddings", 2304),
      .output_width = config.hidden_width,
      .rope_theta = vision.object("rope_parameters").number("rope_theta", 10000),
  };
  if (options.width % (4 * options.heads) != 0) {
    vision.reject("hidden_size", c10::str("a multiple of 4 times num_heads, ", options.heads));
  }
  if (const int64_t side = std::llround(std::sqrt(options.table_entries));
      side * side != options.table_entries) {
    vision.reject("num_position_embeddings", "a square number");
  }
  return options;
}

}  // namespace inphase
