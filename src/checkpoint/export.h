#pragma once

#include <array>

#include "checkpoint/model_folder.h"

namespace inphase {

/// The float32 masters of a live model that was loaded from `source`, with any adapter merged in.
WeightSource weights_of(Model& model, const ModelFolder& source);

/// The folder to export like: with an adapter on a tied head, that head becomes its own tensor.
ModelFolder merge_target(const ModelFolder& source, const LoraOptions& lora);

/// The weights of a model from `source`, in which a tied head can be read under its own name too.
WeightSource with_named_head(WeightSource weights, const ModelFolder& source);

/// How a run rounded its weights to INT4.
struct Int4Training {
  Tuning tuning;
  at::ScalarType dtype;  // of the weights before quantisation
};

/// File contents by name, which replace the source's. A nullopt omits that file or folder.
using ExportFiles = std::map<std::string, std::optional<std::string>>;

struct ExportOptions {
  std::string dtype;     // of the model's tensors; empty keeps each one's published dtype
  bool replace = false;  // otherwise the destination must be absent or empty
  std::optional<Int4Training> int4;
  bool has_mtp_head = false;        // the new values include the MTP head's
  bool has_vision_tower = false;    // likewise
  bool vectors_in_float32 = false;  // norms, biases and convs, as the engine holds them

  /// Set if the run computed in higher precision than the published dtypes. Changed tensors then
  /// stay in float32 if rounding would undo a noticeable part of the training.
  bool keeps_small_changes = false;

  /// The weights that training started from, if the run rounded the stored ones on loading.
  WeightSource start;

  ExportFiles files;
};

/// The files that go with a model's weights: configs, tokenizers, templates, code and licences.
/// An export copies them, so they are also what is fetched from the hub.
inline constexpr std::array kCompanionPatterns = {"*.json",
                                                  "*.jinja",
                                                  "*.txt",
                                                  "*.py",
                                                  "*.model",
                                                  "*.model.v[0-9]",
                                                  "*.tiktoken",
                                                  "additional_chat_templates/*.jinja",
                                                  "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
                                                  "[Nn][Oo][Tt][Ii][Cc][Ee]*",
                                                  "COPYING*",
                                                  "USE_POLICY*"};

/// Refuses a destination that is neither absent nor empty.
void require_vacant(const Path& destination);

/// Writes a Hugging Face folder like `source`, with the same files, names, shapes and dtypes, and
/// new values for the model's tensors. Every other tensor and small file is copied. What was stored
/// quantised becomes bfloat16, and what was trained as INT4 becomes compressed-tensors' INT4.
void export_model(const ModelFolder& source, const WeightSource& weights, const Path& destination,
                  const ExportOptions& options = {});

}  // namespace inphase
