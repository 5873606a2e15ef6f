#pragma once

#include <memory>
#include <optional>

#include "checkpoint/adapter.h"

namespace inphase {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

struct LoadOptions {
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
  bool trainable = true;  // keeps float32 precision behind bfloat16 weights
  ops::Numerics numerics = ops::Numerics::kFast;

  // An adapter is new, with its A drawn from the seed, or comes from a folder.
  LoraOptions lora;
  uint64_t lora_seed = 0;
  Path adapter;

  Mesh mesh;
};

/// A Hugging Face model folder whose config and tensor headers have been read and agree.
class ModelFolder {
 public:
  /// With `random_seed` only config.json is read, and the weights are drawn from that seed.
  explicit ModelFolder(Path path, std::optional<uint64_t> random_seed = {});

  const Path& path() const { return path_; }
  const ModelConfig& config() const { return config_; }
  const TensorIndex& tensors() const { return tensors_; }
  const std::string& prefix() const { return prefix_; }  // of the trunk's tensor names

  /// The values in the files, for as long as this object lives.
  WeightSource stored_weights() const;

  /// The model without memory for its weights.
  std::unique_ptr<Model> declare(const LoadOptions& options = {}) const;
  std::unique_ptr<Model> load(LoadOptions options = {}) const;

  /// The model's name for a stored tensor. It differs only for a tied head, which files may hold
  /// under the embedding's name, its own, or both.
  std::string model_name(const std::string& stored_name) const;

 private:
  const StoredTensor& stored(const Section& section) const;
  void load_base(Model& model) const;
  void check_tensors() const;
  void check_tied_copies() const;

  Path path_;
  std::optional<uint64_t> random_seed_;
  ModelConfig config_;
  TensorIndex tensors_;
  std::string prefix_;
};

}  // namespace inphase
