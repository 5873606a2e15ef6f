#pragma once

#include <memory>
#include <optional>

#include "checkpoint/adapter.h"
#include "checkpoint/stored_weight.h"
#include "layers/freezing.h"

namespace inphase {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

struct LoadOptions {
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
  bool trainable = true;  // keeps float32 master weights for a bfloat16 model
  ops::Numerics numerics = ops::Numerics::kFast;

  // An adapter is either new, with its A drawn from `lora_seed`, or loaded from `adapter`.
  LoraOptions lora;
  uint64_t lora_seed = 0;
  Path adapter;

  Mesh mesh;
  Tuning tuning;
  Freezing freezing;
  Output output = Output::kTokens;

  /// For a plan, which reads only the config: weights count as quantised if that says they are.
  bool assumes_files = false;
};

/// A stored tensor, and the rows of a section that it holds.
struct StoredPart {
  const StoredWeight* weight;
  Range rows;
};

/// A Hugging Face model folder whose config and tensor headers have been read and agree.
class ModelFolder {
 public:
  /// With `random_seed` only config.json is read, and the weights are drawn from that seed.
  explicit ModelFolder(Path path, std::optional<uint64_t> random_seed = {});

  /// The same folder as a reward model. Unless it is one already, its head is new.
  ModelFolder with_score_head() const;

  /// The same folder as a model whose head is a tensor of its own, though its files may have one
  /// for both the head and the embedding. An adapter on a tied head is merged into that.
  ModelFolder with_untied_head() const;
  bool was_untied() const { return was_untied_; }

  /// Whether the section is a reward model's new head, which the files lack.
  bool lacks(const Section& section) const { return has_new_head_ && section.name == kScoreName; }

  const Path& path() const { return path_; }
  const ModelConfig& config() const { return config_; }
  const WeightIndex& weights() const { return weights_; }  // by their names in the files
  const std::string& prefix() const { return prefix_; }    // of the trunk's tensor names

  /// Reads weights from the files. The result must not outlive this object.
  WeightSource stored_weights() const;

  /// The model without memory for its weights.
  std::unique_ptr<Model> declare(const LoadOptions& options = {}) const;
  std::unique_ptr<Model> load(LoadOptions options = {}) const;

  /// The part of `load` that gives a declared model's n-gram tables their values.
  void open_tables(const Model& model) const;

  /// Whether the folder has a vision tower that we run.
  bool has_vision_tower() const;

  /// Gives a model that was loaded from here its vision tower, frozen. It runs no collective.
  void load_vision_tower(Model& model) const;

  /// Where a section's rows are stored, in order. Refuses a missing tensor or another shape.
  std::vector<StoredPart> parts_of(const Section& section) const;

  /// How many matrices a section is: one, or for experts one each, or two if each one's gate and up
  /// projections are stored apart.
  int64_t matrices_in(const Section& section) const;

  /// The precision of the parameter's values in the forward pass. A bfloat16 model stores norms,
  /// biases and convs in float32, but rounds them to the dtype that their export will have.
  at::ScalarType precision_of(const Parameter& parameter) const;

  /// A redundant copy of the tied LM head in the files, or null.
  const StoredWeight* tied_copy() const;

 private:
  const StoredWeight* find(const std::string& model_name) const;
  Tensor read(const Section& section, const Box& box) const;
  void index_names();
  void load_base(Model& model, const LoadOptions& options) const;
  void check_tensors() const;
  void check_vision_tensors() const;
  void check_tied_copies() const;

  Path path_;
  std::optional<uint64_t> random_seed_;
  ModelConfig config_;
  WeightIndex weights_;
  std::map<std::string, std::string> stored_names_;  // keyed by the model's tensor names
  std::string prefix_;
  bool has_new_head_ = false;
  bool was_untied_ = false;
};

}  // namespace inphase
