#pragma once

#include "rl/datum_loss.h"
#include "rl/trainer.h"
#include "train/trained_adapter.h"

// Passes over the data of Tinker's API, in which a client names each position's targets itself.
namespace inphase {

struct Datum {
  Tokens inputs;
  Images images;
  Tokens targets;  // equally many for each input
  DatumTargets values;
};

struct DatumRequest {
  std::vector<Datum> data;
  DatumLossOptions loss;
  TrainedAdapter* adapter = nullptr;
};

struct DatumResult {
  Tensor logprobs;  // float32, on the host: of all the request's targets
  double loss;
};

/// Runs requests for several adapters of a frozen model, in shared microbatches.
std::vector<DatumResult> run_on_adapters(Model& model, const std::vector<DatumRequest>& requests,
                                         bool backward, int64_t microbatch_tokens);

/// Runs a request on all weights of a trainer's model.
DatumResult run_on_trainer(Trainer& trainer, const DatumRequest& request, bool backward);

}  // namespace inphase
