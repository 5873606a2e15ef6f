#pragma once

#include "train/packing.h"

namespace inphase {

/// Teaches the MTP head each of the microbatch's targets from two rows before it, and adds to the
/// gradients of that head alone. `hidden` is the head's input for every row. No prompt may be
/// shared, since a row can have just one next token.
void train_mtp_head(const Model& model, const Microbatch& microbatch, const Tensor& hidden);

}  // namespace inphase
