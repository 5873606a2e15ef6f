#pragma once

#include "checkpoint/model_folder.h"

// Weights on their way from a trainer to a sampler in another process.
namespace inphase {

/// A whole model's weights on the host, in the dtypes that it computes with.
class WeightSnapshot {
 public:
  /// All ranks must take it together, and only the first one's holds anything. An adapter is merged
  /// in, which takes a mesh of one.
  WeightSnapshot(Model& model, const ModelFolder& source);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  /// As a Hugging Face folder, which loses none of their bits.
  void export_to(const Path& destination) const;

 private:
  ModelFolder source_;
  bool is_float32_;
  std::map<std::string, Tensor> tensors_;
};

/// Gives a model on one rank the values of a folder. A missing or misshapen tensor is refused
/// before any is changed. An adapter stays as it is.
void reload_weights(Model& model, const ModelFolder& folder);

/// The same for some tensors by name. Those of an MTP head that the model has not loaded are
/// skipped.
void replace_weights(Model& model, const std::map<std::string, Tensor>& tensors);

}  // namespace inphase
