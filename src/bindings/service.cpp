#include "sample/service.h"

#include "bindings/bindings.h"
#include "bindings/sampler_stats.h"
#include "checkpoint/live_weights.h"
#include "rl/policy.h"

namespace inphase::bindings {

using namespace pybind11::literals;

void bind_service(py::module_& module) {
  py::class_<Progress>(module, "Progress")
      .def_readonly("id", &Progress::id)
      .def_readonly("reply", &Progress::reply)
      .def_readonly("reused_tokens", &Progress::reused_tokens)
      .def_readonly("prompt_logprobs", &Progress::prompt_logprobs)
      .def_readonly("alternatives", &Progress::alternatives)
      .def_readonly("prompt_alternatives", &Progress::prompt_alternatives);

  py::class_<Service>(module, "Service")
      .def(py::init([](const Policy& policy, int64_t context, const SamplingOptions& options,
                       int64_t most_adapters) {
             return std::make_unique<Service>(*policy.model, context, options, most_adapters);
           }),
           "model"_a, "context"_a, "options"_a, "most_adapters"_a = 0, py::keep_alive<1, 2>())
      .def(
          "submit",
          [](Service& self, Tokens prompt, const SamplingOptions& options,
             std::optional<int64_t> score_from, Images images,
             const std::optional<std::shared_ptr<FixedAdapter>>& adapter, std::string grammar) {
            return self.submit({.tokens = std::move(prompt),
                                .score_from = score_from,
                                .images = std::move(images),
                                .grammar = std::move(grammar)},
                               options, adapter.value_or(nullptr));
          },
          "prompt"_a, "options"_a, "score_from"_a = py::none(), "images"_a = Images(),
          "adapter"_a = py::none(), "grammar"_a = "", WithoutGil())
      .def("cancel", &Service::cancel, "id"_a)
      .def("run", &Service::run, "seconds"_a, "only_begun"_a = false, WithoutGil())
      .def("retract", &Service::retract)
      .def("forget_prefixes", &Service::forget_prefixes)
      .def_property_readonly("running", &Service::running)
      .def_property_readonly("seats", &Service::seats)
      .def("stats", [](const Service& self) { return by_name(self.stats()); });

  py::class_<WeightSnapshot, std::shared_ptr<WeightSnapshot>>(module, "WeightSnapshot")
      .def_property_readonly("tensors", &WeightSnapshot::tensors)
      .def(
          "export", [](const WeightSnapshot& self, const std::string& to) { self.export_to(to); },
          "folder"_a, WithoutGil());
  module.def(
      "reload_weights",
      [](Policy& policy, const std::string& folder) {
        reload_weights(*policy.model, ModelFolder(folder));
      },
      "model"_a, "folder"_a, WithoutGil());
  module.def(
      "replace_weights",
      [](Policy& policy, const std::map<std::string, Tensor>& tensors) {
        replace_weights(*policy.model, tensors);
      },
      "model"_a, "tensors"_a, WithoutGil());
}

}  // namespace inphase::bindings
