#include "sample/cached_pass.h"

#include "ops/graphs.h"

namespace inphase {
namespace {

void serve_one_pass(const Model& model) {
  const at::NoGradGuard no_grad;
  for (const Moe* moe : model.moe_layers()) {
    moe->serve_other_ranks();
  }
}

}  // namespace

ops::Span span_of(const Sequence& sequence, std::span<const int32_t> tokens, int64_t position) {
  return {.tokens = tokens,
          .cached_tokens = static_cast<int32_t>(position),
          .slot = sequence.slot,
          .pages = sequence.pages,
          .images = sequence.job->prompt.images};
}

Tensor empty_routes(const Model& model, int64_t rows, at::Device device) {
  return at::empty({rows, model.config().layers, model.routing().per_token},
                   at::device(device).dtype(at::kInt));
}

void append_routes(const Tensor& routes, Reply& reply) {
  const int32_t* first = routes.const_data_ptr<int32_t>();
  reply.routes.insert(reply.routes.end(), first, first + routes.numel());
}

Tensor run_model(const Model& model, const ops::Batch& batch, const Cache& cache) {
  const Tensor& routes = batch.routing.chosen;
  if (routes.defined()) {
    routes.zero_();
  }
  Tensor hidden = model.forward(batch, &cache);
  if (routes.defined()) {
    model.mesh().pp.all_reduce(routes);
  }
  return hidden;
}

void await_other_samplers(const Model& model, int64_t wanted) {
  model.mesh().lockstep->await(model.mesh().ep, wanted, [&] { serve_one_pass(model); });
}

void serve_other_samplers(const Model& model, [[maybe_unused]] bool graphs) {
  Lockstep& lockstep = *model.mesh().lockstep;
  std::unique_ptr<ops::Graphs> captured;
  if constexpr (kCudaBuilt) {
    if (graphs && model.mesh().ep.size() > 1 && model.has_decode_kernels()) {
      captured = ops::cuda::make_graphs();
    }
  }
  const auto serve = [&] { serve_one_pass(model); };
  lockstep.await(model.mesh().ep, Lockstep::kNothing, [&] {
    if (captured && lockstep.decode_rows() > 0) {
      captured->run(lockstep.decode_rows(), serve);
    } else {
      serve();
    }
  });
}

void feed_mtp_head(const Model& model, const Cache& cache, const ops::Batch& batch,
                   const Tensor& hidden, const Tensor& next_tokens, const LatestRows& latest) {
  const MtpHead& mtp_head = *model.mtp_head();
  const Tensor output =
      mtp_head.forward(hidden, model.embedding().embed(next_tokens), batch, &cache);
  mtp_head.latest_outputs(cache).index_copy_(0, latest.slots.to(at::kLong),
                                             output.index_select(0, latest.rows));
}

}  // namespace inphase
