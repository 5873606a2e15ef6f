#pragma once

#include "checkpoint/model_folder.h"
#include "train/optimizer.h"

// What a model holds, computes and sends under a layout, from the layers' own declarations.
namespace inphase {

/// The passes of one update.
struct PlannedStep {
  OptimizerOptions optimizer;
  bool on_gpu;              // taken to be a Hopper card
  int64_t microbatch_rows;  // on each rank of CP
  int64_t microbatches;     // on each rank of DP
};

/// The bytes that a rank holds of a model.
struct StageMemory {
  int64_t weights = 0;
  int64_t quantised = 0;  // the rounded copies that GEMMs read
  int64_t masters = 0;    // the bits that make weights float32
  int64_t moments = 0;
  int64_t reference = 0;  // a copy of the weights that training changes

  // On the host, and not counted above or below:
  int64_t optimizer_on_host = 0;
  int64_t visiting = 0;  // the part of that which can be fetched ahead of the update
  int64_t gradients_on_host = 0;

  // Only during a pass:
  int64_t gradients = 0;
  int64_t activations = 0;        // with all of them kept, and with FSDP's buffers
  int64_t least_activations = 0;  // with every block recomputed
  int64_t scoring = 0;            // for a forward pass alone

  // Of a sampler's cache:
  int64_t page = 0;
  int64_t slot = 0;
};

/// The work of one row on one rank. Products are counted in multiply-adds of the forward pass.
struct RowWork {
  double products = 0;          // with the blocks' matrices, if routing is even
  double fp8_products = 0;      // those of them that run on FP8 tensor cores
  double trained_products = 0;  // those of them whose matrix gets a gradient
  double output_products = 0;   // those of them that recomputation skips
  int64_t head_products = 0;
  bool trains_head = false;

  /// Attention's products for each key, by the most keys that a row meets; 0 stands for all.
  std::map<int64_t, int64_t> key_products;

  int64_t kept_bytes = 0;      // of activations
  int64_t dense_bytes = 0;     // of the matrices that every decode step reads
  int64_t expert_bytes = 0;    // of all of the rank's experts
  int64_t unpacked_bytes = 0;  // of the copies that each pass makes of packed weights
  double routed_share = 0;     // of the experts that a token goes to
  int64_t blocks = 0;
};

/// The first rank of one pipeline stage.
struct StagePlan {
  StageMemory memory;
  RowWork work;
  Traffic sent_bytes;          // with all activations kept
  Traffic most_sent_bytes;     // with every block recomputed
  Traffic scoring_sent_bytes;  // in forward passes alone
};

/// One plan for each stage. It ignores the mesh in `options`, and refuses a layout that does not
/// fit the model.
std::vector<StagePlan> plan_stages(const ModelFolder& folder, LoadOptions options,
                                   const ParallelLayout& layout, const PlannedStep& step);

}  // namespace inphase
