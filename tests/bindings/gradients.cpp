// A loaded model's gradients, by the names of its checkpoint's tensors.

#include "core/device.h"
#include "rl/supervised_update.h"
#include "testing.h"
#include "train/side_losses.h"

namespace inphase::bindings {
namespace {

std::map<std::string, Tensor> gradients(Policy& policy, const std::vector<Row>& rows,
                                        int64_t microbatch_tokens, const std::string& recompute,
                                        int64_t shared_tokens) {
  Model& model = *policy.model;
  std::vector<Example> examples = as_examples(rows);
  for (Example& example : examples) {
    example.shared_tokens = shared_tokens;
  }
  std::vector<Microbatch> microbatches = pack(model, examples, microbatch_tokens);
  const SideLosses side_losses(model, microbatches);
  MetricSums sums;
  const Tensor weights = loss_weights(examples, LossMean::kToken) * target_factors(rows);
  const SupervisedLoss loss(upload(weights, model.device()), sums);
  GradientReduction reduction(model);
  accumulate_gradients(model, microbatches, {}, loss, parse_recompute(recompute), reduction);

  std::map<std::string, Tensor> result;
  for (const SectionRef& ref : sections_of(model.parameters())) {
    if (!ref.parameter->is_frozen()) {
      result[ref.section().name] =
          ref.read({ref.parameter->grad()}, Box::all_of(ref.section().shape));
    }
  }
  for (Parameter& parameter : model.parameters()) {
    parameter.release_grad();
  }
  return result;
}

}  // namespace

void bind_gradients(py::module_& testing) {
  using namespace pybind11::literals;
  testing.def("gradients", gradients, "model"_a, "rows"_a,
              "microbatch_tokens"_a = kMicrobatchTokens, "recompute"_a = "auto",
              "shared_tokens"_a = 0, WithoutGil());
}

}  // namespace inphase::bindings
