#pragma once

#include "checkpoint/model_folder.h"

namespace inphase {

/// A training step with AdamW, in which every row has a target.
struct PlannedStep {
  at::ScalarType dtype;
  at::ScalarType moment_dtype;
  int64_t lora_rank;
  bool reference;           // a copy of the starting weights is kept, for the KL term
  int64_t microbatch_rows;  // on each rank of CP
  int64_t microbatches;     // on each rank of DP
};

/// Each figure is the maximum over all ranks.
struct LayoutPlan {
  int64_t state_bytes = 0;       // weights, masters, gradients and moments
  int64_t peak_bytes = 0;        // with all activations kept
  int64_t least_peak_bytes = 0;  // with every block recomputed
  Traffic sent_bytes;            // with all activations kept
  Traffic most_sent_bytes;       // with every block recomputed
};

/// Predicts a GPU's memory and the traffic from the layers' own declarations. Refuses a layout that
/// does not fit the model.
LayoutPlan plan_layout(const ModelFolder& folder, const ParallelLayout& layout,
                       const PlannedStep& step);

}  // namespace inphase
