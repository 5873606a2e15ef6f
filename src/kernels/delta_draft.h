#pragma once

#include <span>

#include "kernels/delta_step.h"

namespace inphase::kernels {

/// What one token would add to one value head's state.
struct alignas(16) DraftUpdate {
  float key[128];
  float value[128];
  float g;
};

/// A decode step whose rows come in runs of `width`, one for each sequence: consecutive tokens, and
/// then any padding.
struct DeltaDraft {
  DeltaStep step;
  int width;               // at most kMostDraftRows
  PendingWrites* pending;  // [slots, value heads]
  DraftUpdate* updates;    // [rows, value heads]
};

/// Writes the output and the updates, and leaves the cache as it is.
void delta_draft(const DeltaDraft& op, Output output, cudaStream_t stream);

/// Enters each run's first row and the `right` rows after it into the cache, as `delta_step` would.
/// The layers have one shape.
void commit_delta_drafts(std::span<const DeltaDraft> layers, const int64_t* right,
                         cudaStream_t stream);

}  // namespace inphase::kernels
