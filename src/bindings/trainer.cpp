#include "bindings/bindings.h"
#include "rl/row_passes.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

std::unique_ptr<Trainer> make_trainer(const std::string& folder, py::handle options,
                                      const Mesh& mesh) {
  const Options given = as_options(options);
  const py::gil_scoped_release no_gil;
  return std::make_unique<Trainer>(TrainerOptions::read(given, folder, mesh));
}

std::vector<Reply> sample(Trainer& trainer, const std::vector<Row>& prompts,
                          const SamplingOptions& options) {
  const py::handle no_callback = Py_None;
  return trainer.sample(as_prompts(prompts), options, {stop_check(no_callback)});
}

RowResult backward_policy(Trainer& trainer, const Rows& rows, const Tensor& weights,
                          const Tensor& advantages, const std::optional<Tensor>& old_logprobs,
                          py::handle options, ops::Distribution distribution) {
  const PolicyLossOptions loss = PolicyLossOptions::read(as_options(options));
  const py::gil_scoped_release no_gil;
  return backward_policy_loss(trainer, rows,
                              {.weights = weights,
                               .advantages = advantages,
                               .old_logprobs = old_logprobs.value_or(Tensor())},
                              loss, distribution);
}

void save(Trainer& trainer, const std::string& folder, const std::string& metadata) {
  trainer.start_saving(folder, {.step = trainer.updates(), .metadata = metadata})->finish();
}

void load_checkpoint(Trainer& trainer, const Checkpoint& checkpoint) {
  const RankGroup& world = trainer.mesh().world;
  trainer.mesh().together([&] { checkpoint.verify(world.rank(), world.size()); });
  trainer.load(checkpoint);
}

void export_model_to(Trainer& trainer, const std::string& folder, const std::string& dtype,
                     const ExportFiles& files) {
  trainer.export_to({.model = folder, .options = {.dtype = dtype, .files = files}});
}

void export_adapter_to(Trainer& trainer, const std::string& folder, const std::string& base_name) {
  trainer.export_to({.adapter = folder, .base_name = base_name});
}

}  // namespace

void bind_trainer(py::module_& module) {
  py::class_<ops::Distribution>(module, "Distribution")
      .def(py::init<float, float, int64_t>(), "temperature"_a, "top_p"_a, "top_k"_a);
  py::class_<RowResult>(module, "RowResult")
      .def_readonly("logprobs", &RowResult::logprobs)
      .def_readonly("metrics", &RowResult::metrics);
  py::class_<UpdateReport>(module, "UpdateReport")
      .def_readonly("grad_norm", &UpdateReport::grad_norm)
      .def_readonly("applied", &UpdateReport::applied);

  py::class_<Trainer>(module, "Trainer")
      .def(py::init(&make_trainer), "folder"_a, "options"_a, "mesh"_a)
      .def_property_readonly("updates", &Trainer::updates)
      .def(
          "load_vision_tower", [](Trainer& self) { self.policy().load_vision_tower(); },
          WithoutGil())
      .def("encoded_images", [](const Trainer& self) { return self.model().encoded_images(); })
      .def("sample", sample, "prompts"_a, "options"_a, WithoutGil())
      .def("forward", forward_rows, "rows"_a, "distribution"_a, WithoutGil())
      .def("backward_cross_entropy", backward_cross_entropy, "rows"_a, "weights"_a,
           "distribution"_a, WithoutGil())
      .def("backward_policy_loss", backward_policy, "rows"_a, "weights"_a, "advantages"_a,
           "old_logprobs"_a, "options"_a, "distribution"_a)
      .def("backward_from", backward_from, "rows"_a, "d_logprobs"_a, "distribution"_a, WithoutGil())
      .def_property_readonly("passes", &Trainer::passes)
      .def("drop_last_pass", &Trainer::drop_last_pass, WithoutGil())
      .def("optim_step", &Trainer::optim_step, "lr"_a, WithoutGil())
      .def("zero_grad", &Trainer::zero_grad, WithoutGil())
      .def("reset_optimizer", &Trainer::reset_optimizer, WithoutGil())
      .def("snapshot", &Trainer::snapshot, WithoutGil())
      .def("save", save, "folder"_a, "metadata"_a, WithoutGil())
      .def("load", load_checkpoint, "checkpoint"_a, WithoutGil())
      .def("export_model", export_model_to, "folder"_a, "dtype"_a, "files"_a, WithoutGil())
      .def("export_adapter", export_adapter_to, "folder"_a, "base_name"_a, WithoutGil());
}

}  // namespace inphase::bindings
