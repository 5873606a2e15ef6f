#pragma once

#include "checkpoint/model_folder.h"

// Weight synchronisation from a trainer to a sampler in another process.
namespace inphase {

/// A whole model's weights on the host, in the dtypes that it computes with.
class WeightSnapshot {
 public:
  /// Collective; only the first rank's snapshot holds the tensors. Any adapter is merged in, which
  /// requires a single rank.
  WeightSnapshot(Model& model, const ModelFolder& source);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  /// Writes a Hugging Face folder, losslessly.
  void export_to(const Path& destination) const;

 private:
  ModelFolder source_;
  bool is_float32_;
  std::map<std::string, Tensor> tensors_;
};

/// Loads a folder's weights into a single-rank model, leaving any adapter alone. A missing or
/// misshapen tensor is refused before any weight changes.
void reload_weights(Model& model, const ModelFolder& folder);

/// Like `reload_weights`, for named tensors. Those of an MTP head that is not loaded are skipped.
void replace_weights(Model& model, const std::map<std::string, Tensor>& tensors);

}  // namespace inphase
