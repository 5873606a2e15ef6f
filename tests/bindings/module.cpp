// `inphase._testing`: single ops, so that the tests can hold each kernel against float64 maths.
// Nothing here checks its arguments, and none of it is public.

#include "checkpoint/model_folder.h"
#include "core/random.h"
#include "ops/adamw.h"
#include "ops/copy_blocks.h"
#include "ops/fused_gemms.h"
#include "ops/gemm.h"
#include "ops/image_attention.h"
#include "ops/logits.h"
#include "ops/norm.h"
#include "ops/rows.h"
#include "ops/swiglu.h"
#include "parallel/transport.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

using OptionalTensor = std::optional<Tensor>;

Tensor project(const Tensor& x, const Tensor& weight, const OptionalTensor& residual, bool exact) {
  return ops::project(x, weight, residual.value_or(Tensor()), numerics_of(exact));
}

std::pair<Tensor, Tensor> rms_norm(const Tensor& x, const Tensor& weight, float eps, float offset) {
  const ops::NormResult result = ops::rms_norm(x, weight, {eps, offset});
  return {result.normed, result.residual};
}

Tensor image_attention(const Tensor& projected, const Tensor& cos_sin, std::vector<int32_t> edges,
                       bool exact) {
  return ops::image_attention(projected, cos_sin, {std::move(edges), projected.device()},
                              numerics_of(exact));
}

/// The log-probabilities, the entropy and the gradient of the logits.
Tensors score_tokens(const Tensor& logits, const Tensor& targets, const Tensor& d_logprobs,
                     const OptionalTensor& d_entropy, float temperature, float top_p,
                     int64_t top_k) {
  const ops::Distribution distribution = {temperature, top_p, top_k};
  const Tensor grad = logits.clone();
  if (!d_entropy) {
    const auto [scores, factors] = ops::score_and_write_logit_grads(grad, targets, distribution);
    return {scores.logprobs, scores.entropy, grad * (factors * d_logprobs).unsqueeze(1)};
  }
  const ops::TokenScores scores = ops::score_tokens(logits, targets, distribution);
  ops::replace_logits_by_gradient(grad, targets, distribution, scores, d_logprobs, *d_entropy);
  return {scores.logprobs, scores.entropy, grad};
}

/// For the logits x * weight': the log-probabilities, the entropy, the gradients and their factors.
Tensors score_gemm(const Tensor& x, const Tensor& weight, const Tensor& targets,
                   float temperature) {
  const auto [values, logit_grads] =
      ops::project_to_logit_grads(x, weight, targets, {temperature}, ops::Numerics::kFast);
  return {logit_grads.scores.logprobs, logit_grads.scores.entropy, values, logit_grads.factors};
}

void add_rows(const Tensor& sums, const Tensor& targets, const Tensor& rows) {
  ops::add_rows(sums, ops::RowMap(targets), rows);
}

Tensors swiglu_gemm([[maybe_unused]] const Tensor& x, [[maybe_unused]] const Tensor& weight,
                    [[maybe_unused]] bool keep_gate_up) {
  if constexpr (kCudaBuilt) {
    const auto [gate_up, result] = ops::cuda::project_swiglu(x, weight, keep_gate_up);
    return {gate_up, result};
  }
  return {};
}

Tensor swiglu_backward_gemm([[maybe_unused]] const Tensor& d_out,
                            [[maybe_unused]] const Tensor& down,
                            [[maybe_unused]] const Tensor& gate_up) {
  if constexpr (kCudaBuilt) {
    return ops::cuda::project_back_through_swiglu(d_out, down, gate_up);
  }
  return {};
}

Tensors sample_tokens(const Tensor& logits, const Tensor& uniforms, float temperature, float top_p,
                      int64_t top_k) {
  const ops::SampledTokens sampled =
      ops::sample_tokens(logits, uniforms, {temperature, top_p, top_k});
  return {sampled.tokens, sampled.logprobs};
}

/// AdamW from `start` over `grads`, with the weights held in `dtype`. Returns the master, the held
/// weights and both moments.
Tensors adamw(const Tensor& start, const Tensors& grads, at::ScalarType dtype,
              at::ScalarType moment_dtype, float lr, float weight_decay) {
  const ops::MasterWeights weights = {
      at::empty_like(start, dtype),
      dtype == at::kFloat ? Tensor() : at::empty_like(start, at::kShort)};
  weights.write(start);
  const ops::Moments moments = {at::zeros_like(start, moment_dtype),
                                at::zeros_like(start, moment_dtype)};
  kernels::AdamWStep step = {.lr = lr,
                             .beta1 = 0.9F,
                             .beta2 = 0.999F,
                             .eps = 1e-8F,
                             .weight_decay = weight_decay,
                             .grad_scale = 1};
  for (size_t update = 1; update <= grads.size(); ++update) {
    step.mean_correction = static_cast<float>(1 / (1 - std::pow(step.beta1, update)));
    step.square_correction = static_cast<float>(1 / (1 - std::pow(step.beta2, update)));
    step.rounding_seed = RandomKey(update).bits();
    ops::adamw_update(weights, moments, grads[update - 1], step);
  }
  return {weights.read(), weights.value, moments.mean, moments.square};
}

/// What a rank would write to a checkpoint: each piece's tensor, corner and shape.
auto written_shards(const std::string& folder, const ParallelLayout& layout, int64_t rank) {
  const auto model = ModelFolder(folder, /*random_seed=*/0).declare({.mesh = {layout, rank}});
  std::vector<std::tuple<std::string, int64_t, int64_t, std::vector<int64_t>>> shards;
  for (const SectionRef& ref : sections_of(model->parameters())) {
    for (const auto& [box, held] :
         ref.is_first_holder() ? ref.shards() : std::vector<OwnedShard>()) {
      shards.emplace_back(ref.section().name, box.rows.begin, box.columns.begin,
                          box.shape_in(ref.section().shape));
    }
  }
  return shards;
}

/// Each collective of a c10d group of one rank, which a RankGroup would skip.
Tensors run_collectives(const std::string& group, const Tensor& values) {
  const std::shared_ptr<Transport> transport = c10d_transport(group);
  Tensors results = {values.clone()};
  const auto next = [&] { return results.emplace_back(at::zeros_like(values)); };
  transport->all_reduce(results.front())();
  transport->all_gather(next(), values)();
  transport->reduce_scatter(next(), values)();
  transport->all_to_all(next(), values, {})();
  transport->all_to_all(next(), values, {{values.size(0)}, {values.size(0)}})();
  return results;
}

}  // namespace

PYBIND11_MODULE(_testing, testing) {
  py::register_local_exception_translator(translate_exception);
  testing.def("rms_norm", rms_norm, WithoutGil());
  testing.def("project", project, WithoutGil());
  testing.def("copy_blocks", ops::copy_blocks, WithoutGil());
  testing.def("add_rows", add_rows, WithoutGil());
  testing.def("swiglu", ops::swiglu, WithoutGil());
  testing.def("image_attention", image_attention, WithoutGil());
  bind_mixer_testing(testing);
  bind_sparse_testing(testing);
  bind_packed_testing(testing);
  bind_skinny_testing(testing);
  bind_gradients(testing);
  bind_faults(testing);
  bind_thread_ranks(testing);
  testing.def("score_tokens", score_tokens, WithoutGil());
  testing.def("score_gemm", score_gemm, WithoutGil());
  testing.def("swiglu_backward_gemm", swiglu_backward_gemm, WithoutGil());
  testing.def("swiglu_gemm", swiglu_gemm, WithoutGil());
  testing.def("sample_tokens", sample_tokens, WithoutGil());
  testing.def("run_collectives", run_collectives, WithoutGil());
  testing.def("written_shards", written_shards, WithoutGil());
  testing.def("adamw", adamw, WithoutGil());
}

}  // namespace inphase::bindings
