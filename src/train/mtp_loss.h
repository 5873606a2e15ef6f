#pragma once

#include "train/packing.h"

namespace inphase {

/// Trains the MTP head to predict each target from two positions earlier. Only that head receives
/// gradients. `hidden` has its input for every row. Prompts must not be shared, since each row
/// needs a unique next token.
void train_mtp_head(const Model& model, const Microbatch& microbatch, const Tensor& hidden);

}  // namespace inphase
