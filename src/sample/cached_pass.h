#pragma once

#include "models/model.h"
#include "sample/sequence.h"

// Helpers shared by prefill, decode and speculative decoding.
namespace inphase {

ops::Span span_of(const Sequence& sequence, std::span<const int32_t> tokens, int64_t position);

/// Uninitialised int32 [rows, layers, experts per token].
Tensor empty_routes(const Model& model, int64_t rows, at::Device device);
void append_routes(const Tensor& routes, Reply& reply);

/// The model's forward pass, which leaves the routes of all stages in `batch.routing.chosen`.
Tensor run_model(const Model& model, const ops::Batch& batch, const Cache& cache);

/// Under EP, every forward pass needs all ranks of the group, so this must precede `run_model`.
/// `wanted` is a decode step's rows, or `Lockstep::kPrefill`.
void await_other_samplers(const Model& model, int64_t wanted);

/// A rank that has stopped sampling, for any reason, calls this to keep serving its experts until
/// the others have stopped too. With `graphs`, it may capture its part of their decode steps.
void serve_other_samplers(const Model& model, bool graphs);

/// For each slot, the batch row of its sequence's latest token.
struct LatestRows {
  Tensor slots;
  Tensor rows;
};

/// Runs the MTP head on the batch to fill its KV cache, and saves its output at the `latest` rows.
void feed_mtp_head(const Model& model, const Cache& cache, const ops::Batch& batch,
                   const Tensor& hidden, const Tensor& next_tokens, const LatestRows& latest);

}  // namespace inphase
