#pragma once

#include "checkpoint/model_folder.h"
#include "layers/adapter_layout.h"

namespace inphase {

/// All that an adapter's training depends on. Each tensor is flat and float32.
struct AdapterState {
  /// Each A is drawn as peft draws it, and each B is zero.
  static AdapterState fresh(const Model& model, LoraOptions options, uint64_t seed);

  /// From a folder in peft's format. Without `with_moments` they are undefined.
  static AdapterState read(const Model& model, const Path& folder, bool with_moments);

  /// Replaces `destination` atomically. Any moments go into a file of their own.
  void write(const Path& destination, const ModelFolder& base, const std::string& base_name) const;

  /// The weights as the model computes with them. Refuses any that are not finite then.
  std::shared_ptr<FixedAdapter> fixed(const Model& model) const;

  std::shared_ptr<const AdapterLayout> layout;
  Tensor values;
  ops::Moments moments;
  int64_t updates = 0;
};

}  // namespace inphase
