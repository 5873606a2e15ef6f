#pragma once

#include "checkpoint/model_folder.h"

// Which of a frozen model's weights stay quantised in memory, and how they get there from the
// files.
namespace inphase {

/// Packs the linear layers and experts of a model that has only been declared, if they are frozen:
/// in the run's quantisation, or else as the files have them.
void choose_packings(const ModelFolder& folder, const LoadOptions& options, Model& model);

/// Copies the files' codes and scales into a parameter that is packed as they are.
void load_codes(const ModelFolder& folder, Parameter& parameter);

/// Whether the files have any of the parameter's rows in quantised form.
bool is_stored_quantised(const ModelFolder& folder, Parameter& parameter);

}  // namespace inphase
