#pragma once

#include "models/model.h"
#include "sample/sequence.h"

// What prefill, decode and speculation share.
namespace inphase {

ops::Span span_of(const Sequence& sequence, std::span<const int32_t> tokens, int64_t position);

/// For `rows` rows of a model with experts.
Tensor empty_routes(const Model& model, int64_t rows, at::Device device);
void append_routes(const Tensor& routes, Reply& reply);

/// The model's forward pass, which leaves the routes of all stages in `batch.routing.chosen`.
Tensor run_model(const Model& model, const ops::Batch& batch, const Cache& cache);

/// Under EP, every forward pass of a sampler needs all ranks of its group. So a rank that has no
/// more to sample, for whatever reason, calls this, which returns when none has.
void serve_other_samplers(const Model& model);

/// One row of a batch for each of these slots.
struct LatestRows {
  Tensor slots;
  Tensor rows;
};

/// Lets the MTP head cache the batch's rows, and keeps its output at each sequence's latest.
void feed_mtp_head(const Model& model, const Cache& cache, const ops::Batch& batch,
                   const Tensor& hidden, const Tensor& next_tokens, const LatestRows& latest);

}  // namespace inphase
