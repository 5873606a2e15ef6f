#include "bindings/bindings.h"
#include "rl/datum_passes.h"

// Many adapters on one model, and the passes that Tinker's API asks for.
namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

std::vector<std::string> adapter_modules(const Policy& policy) {
  std::vector<std::string> names;
  if (const auto& sites = policy.model->lora().sites) {
    for (const AdapterSite& site : *sites) {
      std::ranges::transform(site.modules, std::back_inserter(names), &AdapterSite::Module::name);
    }
  }
  return names;
}

void bind_updates_of_adapters(py::module_& module) {
  py::class_<OptimizerOptions>(module, "AdamW")
      .def(py::init([](double beta1, double beta2, double eps, double decay, double clip) {
             return OptimizerOptions{.beta1 = beta1,
                                     .beta2 = beta2,
                                     .eps = eps,
                                     .weight_decay = decay,
                                     .clip_grad = clip};
           }),
           "beta1"_a, "beta2"_a, "eps"_a, "weight_decay"_a, "clip_grad"_a);
  py::class_<TrainedAdapter>(module, "TrainedAdapter")
      .def(py::init([](const Policy& policy, const AdapterState& state) {
             return std::make_unique<TrainedAdapter>(*policy.model, state);
           }),
           "model"_a, "state"_a, py::keep_alive<1, 2>())
      .def("park", &TrainedAdapter::park, WithoutGil())
      .def_property_readonly("is_parked", &TrainedAdapter::is_parked)
      .def("update", &TrainedAdapter::update, "lr"_a, "settings"_a, WithoutGil())
      .def("zero_grad", &TrainedAdapter::zero_grad)
      .def("state", &TrainedAdapter::state, "with_moments"_a, WithoutGil())
      .def("snapshot", &TrainedAdapter::snapshot, WithoutGil());
  module.def(
      "update_trainer",
      [](Trainer& trainer, double lr, const OptimizerOptions& settings) {
        trainer.set_adamw(settings);
        return trainer.optim_step(lr);
      },
      "trainer"_a, "lr"_a, "settings"_a, WithoutGil());
}

DatumLossOptions datum_loss(const std::string& name, double clip_low, double clip_high,
                            double beta) {
  using Kind = DatumLossOptions::Kind;
  const std::map<std::string, Kind> kinds = {{"cross_entropy", Kind::kCrossEntropy},
                                             {"importance_sampling", Kind::kImportanceSampling},
                                             {"ppo", Kind::kPpo},
                                             {"cispo", Kind::kCispo},
                                             {"dro", Kind::kDro},
                                             {"gspo", Kind::kGspo}};
  require(kinds.contains(name), "unknown loss '", name, "'");
  return {kinds.at(name), clip_low, clip_high, beta};
}

void bind_datums(py::module_& module) {
  py::class_<Datum>(module, "Datum")
      .def(py::init([](Tokens inputs, Images images, Tokens targets, const Tensor& weights,
                       const Tensor& logprobs, const Tensor& advantages, const Tensor& ratio_mask) {
             return Datum{std::move(inputs),
                          std::move(images),
                          std::move(targets),
                          {weights, logprobs, advantages, ratio_mask}};
           }),
           "inputs"_a, "images"_a, "targets"_a, "weights"_a, "logprobs"_a, "advantages"_a,
           "ratio_mask"_a);
  py::class_<DatumLossOptions>(module, "DatumLoss")
      .def(py::init(&datum_loss), "name"_a, "clip_low_threshold"_a = 0.0,
           "clip_high_threshold"_a = 0.0, "beta"_a = 0.0);
  py::class_<DatumRequest>(module, "DatumRequest")
      .def(py::init<std::vector<Datum>, DatumLossOptions, TrainedAdapter*>(), "data"_a, "loss"_a,
           "adapter"_a = static_cast<TrainedAdapter*>(nullptr), py::keep_alive<1, 4>());
  py::class_<DatumResult>(module, "DatumResult")
      .def_readonly("logprobs", &DatumResult::logprobs)
      .def_readonly("loss", &DatumResult::loss);
  module.def(
      "run_on_adapters",
      [](Policy& policy, const std::vector<DatumRequest>& requests, bool backward, int64_t tokens) {
        return run_on_adapters(*policy.model, requests, backward, tokens);
      },
      "model"_a, "requests"_a, "backward"_a, "microbatch_tokens"_a, WithoutGil());
  module.def("run_on_trainer", run_on_trainer, "trainer"_a, "request"_a, "backward"_a,
             WithoutGil());
}

}  // namespace

void bind_adapter_weights(py::module_& module) {
  module.def("adapter_modules", adapter_modules, "model"_a);
  py::class_<AdapterState> state(module, "AdapterState");
  py::class_<FixedAdapter, std::shared_ptr<FixedAdapter>>(module, "FixedAdapter")
      .def(
          "state",
          [](const FixedAdapter& self) {
            return AdapterState{self.layout, self.values.to(at::kFloat)};
          },
          WithoutGil());
  state
      .def_static(
          "fresh",
          [](const Policy& policy, int64_t rank, double alpha, std::vector<std::string> targets,
             uint64_t seed) {
            return AdapterState::fresh(*policy.model, {rank, alpha, std::move(targets)}, seed);
          },
          "model"_a, "rank"_a, "alpha"_a, "targets"_a, "seed"_a, WithoutGil())
      .def_static(
          "read",
          [](const Policy& policy, const std::string& folder, bool with_moments) {
            return AdapterState::read(*policy.model, folder, with_moments);
          },
          "model"_a, "folder"_a, "with_moments"_a = false, WithoutGil())
      .def(
          "write",
          [](const AdapterState& self, const std::string& folder, const Policy& policy,
             const std::string& base_name) { self.write(folder, policy.folder, base_name); },
          "folder"_a, "model"_a, "base_name"_a, WithoutGil())
      .def(
          "fixed",
          [](const AdapterState& self, const Policy& policy) { return self.fixed(*policy.model); },
          "model"_a, WithoutGil());
}

void bind_adapter_training(py::module_& module) {
  bind_updates_of_adapters(module);
  bind_datums(module);
}

}  // namespace inphase::bindings
