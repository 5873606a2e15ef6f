#include "rl/run.h"

#include "bindings/conversation.h"
#include "bindings/run_options.h"
#include "checkpoint/history.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

std::unique_ptr<Run> make_run(const std::string& model_folder, const std::string& out,
                              py::handle options, const SamplingOptions& sampling, int64_t steps,
                              int64_t row_count, const std::string& notes,
                              const std::string& model_name, const Mesh& mesh,
                              const std::string& teacher_folder, const ExportFiles& export_files) {
  RunOptions run = read_run_options(options, sampling, mesh);
  run.model_folder = model_folder;
  run.model_name = model_name;
  run.out = out;
  run.steps = steps;
  run.row_count = row_count;
  run.teacher_folder = teacher_folder;
  run.notes = notes;
  run.export_files = export_files;
  const py::gil_scoped_release no_gil;
  return std::make_unique<Run>(std::move(run));
}

/// Sets a hook to the method of that name, unless the object has none or has None there.
template <typename Result, typename... Arguments>
void connect(std::function<Result(Arguments...)>& hook, py::handle object, const char* name) {
  if (!py::getattr(object, name, py::none()).is_none()) {
    hook = method<Result>(object, name);
  }
}

bool run_with_hooks(Run& run, py::handle object) {
  const py::object should_stop = object.attr("should_stop");
  Hooks hooks = {.should_stop = stop_check(should_stop)};
  connect(hooks.rows, object, "rows");
  connect(hooks.after_step, object, "after_step");
  connect(hooks.submit, object, "submit");
  connect(hooks.withdraw, object, "withdraw");
  connect(hooks.verdicts, object, "verdicts");
  connect(hooks.choose_buffered, object, "choose_buffered");
  connect(hooks.review, object, "review");
  connect(hooks.advantages, object, "advantages");
  connect(hooks.loss, object, "loss");
  connect(hooks.record, object, "record");
  const py::object episodes = py::getattr(object, "episodes", py::none());
  if (!episodes.is_none()) {
    connect(hooks.start_episodes, episodes, "start");
    connect(hooks.finish_episodes, episodes, "finish");
    connect(hooks.drop_episodes, episodes, "drop");
    connect(hooks.publish_weights, object, "publish_weights");
    if (!hooks.publish_weights) {
      hooks.converse = conversation_with(episodes);
    }
  }
  const py::gil_scoped_release no_gil;
  return run.run(hooks);
}

ModelFolder starting_model(const Checkpoint& checkpoint, const std::string& folder) {
  const bool config_only = checkpoint.state().random_weights;
  return ModelFolder(folder, config_only ? std::optional<uint64_t>(0) : std::nullopt);
}

void export_checkpoint(const std::string& path, const std::string& model_folder,
                       const std::string& folder, const std::string& dtype, bool trained_in_float32,
                       const ExportFiles& files) {
  const Checkpoint checkpoint(path);
  checkpoint.export_to(folder, starting_model(checkpoint, model_folder),
                       {.dtype = dtype, .keeps_small_changes = trained_in_float32, .files = files});
}

void export_adapter(const std::string& path, const std::string& model_folder,
                    const std::string& folder, const std::string& model_name) {
  const Checkpoint checkpoint(path);
  require_vacant(folder);
  checkpoint.export_adapter(folder, starting_model(checkpoint, model_folder), model_name);
}

}  // namespace

void bind_run(py::module_& module) {
  py::class_<Run>(module, "Run")
      .def(py::init(&make_run), "model_folder"_a, "out"_a, "options"_a, "sampling"_a, "steps"_a,
           "row_count"_a, "notes"_a, "model_name"_a = "", "mesh"_a = Mesh(),
           "teacher_folder"_a = "", "export_files"_a = ExportFiles())
      .def_property_readonly("remarks", &Run::remarks)
      .def_property_readonly("step", &Run::step)
      .def_property_readonly("model", &Run::policy, py::return_value_policy::reference_internal)
      .def("run", run_with_hooks, "hooks"_a);

  py::class_<Checkpoint>(module, "CheckpointInfo")
      .def_property_readonly("folder",
                             [](const Checkpoint& self) { return self.folder().string(); })
      .def_property_readonly("step", [](const Checkpoint& self) { return self.state().step; })
      .def_property_readonly("notes", [](const Checkpoint& self) { return self.state().notes; })
      .def("masters", &Checkpoint::masters)
      .def("moments", &Checkpoint::moments);
  py::class_<StoredPieces>(module, "StoredTensors")
      .def("names", &StoredPieces::names)
      .def("read", py::overload_cast<const std::string&>(&StoredPieces::read, py::const_),
           "name"_a);
  module.def(
      "read_checkpoint", [](const std::string& folder) { return Checkpoint(folder); }, "folder"_a);
  module.def(
      "latest_checkpoint", [](const std::string& out) { return latest_checkpoint(out); }, "out"_a);
  module.def(
      "checkpoint_folders",
      [](const std::string& out) {
        const std::vector<Path> folders = list_checkpoints(out);
        return std::vector<std::string>(folders.begin(), folders.end());
      },
      "out"_a);
  module.attr("COMPANION_PATTERNS") =
      std::vector<std::string>(kCompanionPatterns.begin(), kCompanionPatterns.end());
  module.def("export_checkpoint", export_checkpoint, "checkpoint"_a, "model_folder"_a, "folder"_a,
             "dtype"_a = "", "trained_in_float32"_a = false, "files"_a = ExportFiles(),
             WithoutGil());
  module.def("export_adapter", export_adapter, "checkpoint"_a, "model_folder"_a, "folder"_a,
             "model_name"_a, WithoutGil());
}

}  // namespace inphase::bindings
