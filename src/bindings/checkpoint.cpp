#include "bindings/bindings.h"
#include "checkpoint/history.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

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

void bind_checkpoint(py::module_& module) {
  py::class_<StoredShards>(module, "StoredTensors")
      .def("names", &StoredShards::names)
      .def("read", py::overload_cast<const std::string&>(&StoredShards::read, py::const_),
           "name"_a);
  py::class_<Checkpoint>(module, "CheckpointInfo")
      .def_property_readonly("folder",
                             [](const Checkpoint& self) { return self.folder().string(); })
      .def_property_readonly("step", [](const Checkpoint& self) { return self.state().step; })
      .def_property_readonly("interim", [](const Checkpoint& self) { return self.state().interim; })
      .def_property_readonly("metadata",
                             [](const Checkpoint& self) { return self.state().metadata; })
      .def("masters", &Checkpoint::masters)
      .def("moments", &Checkpoint::moments);
  module.def(
      "read_checkpoint", [](const std::string& folder) { return Checkpoint(folder); }, "folder"_a);
  module.def(
      "latest_checkpoint", [](const std::string& out) { return latest_checkpoint(out); }, "out"_a);
  module.def(
      "prunable_checkpoints",
      [](const std::string& out, int64_t keep) { return prunable_checkpoints(out, keep); }, "out"_a,
      "keep"_a);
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
