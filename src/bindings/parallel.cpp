#include "bindings/bindings.h"
#include "checkpoint/model_folder.h"
#include "core/device.h"
#include "parallel/connect.h"
#include "parallel/delivery.h"
#include "parallel/lifeline.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

Mesh make_mesh(const ParallelLayout& layout, int64_t rank,
               const std::map<std::string, std::string>& process_groups) {
  Mesh::Transports transports;
  for (const auto& [name, process_group] : process_groups) {
    transports[name] = c10d_transport(process_group);
  }
  return {layout, rank, transports};
}

std::vector<py::bytes> share(const Mesh& mesh, const py::bytes& own) {
  const std::string message = own;
  std::vector<Json> messages;
  {
    const py::gil_scoped_release no_gil;
    messages = mesh.world.share(Json::binary({message.begin(), message.end()}));
  }
  std::vector<py::bytes> all;
  for (const Json& each : messages) {
    const std::vector<uint8_t>& bytes = each.get_binary();
    all.emplace_back(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  return all;
}

/// An EngineError is not shared, since the other ranks may be waiting in the task's collectives.
void together(const Mesh& mesh, py::handle task) {
  std::exception_ptr unshared;
  try {
    mesh.together([&] {
      try {
        method<void>(task, "__call__")();
      } catch (const py::error_already_set& error) {
        const py::gil_scoped_acquire gil;
        if (!error.matches(py::module_::import("inphase._engine").attr("EngineError"))) {
          throw;
        }
        unshared = std::current_exception();
        throw RanksLost("");  // the one exception that `Mesh::together` lets through
      }
    });
  } catch (const RanksLost&) {
    std::rethrow_exception(unshared ? unshared : std::current_exception());
  }
}

void connect(const std::string& name, const std::string& process_group, int64_t rank, int64_t size,
             const std::string& device, int64_t bytes, bool all_to_all, bool pipeline) {
  const RankGroup group(name, rank, size, c10d_transport(process_group),
                        std::make_shared<Traffic>());
  const at::Device place = parse_device(device);
  connect_collectives(group, place, bytes);
  if (all_to_all) {
    connect_all_to_all(group, place, bytes);
  }
  if (pipeline) {
    connect_pipeline(group, place, bytes);
  }
}

py::str cause_of_failure(const Lifeline& lifeline, double seconds) {
  std::string cause;
  {
    const py::gil_scoped_release no_gil;
    cause = lifeline.cause(seconds);
  }
  return py::bytes(cause).attr("decode")("utf-8", "replace");  // it may be cut within a character
}

ModelFolder config_only(const std::string& folder) {
  return ModelFolder(folder, /*random_seed=*/0);
}

void check_layout(const std::string& folder, const ParallelLayout& layout, bool exact) {
  // A stage may lack a kind of layer, so the split of heads is checked on the whole model too.
  ParallelLayout one_stage = layout;
  one_stage.pp = 1;
  const ModelFolder model = config_only(folder);
  for (const ParallelLayout& each : {layout, one_stage}) {
    const Mesh mesh(each, 0);
    model.declare({.numerics = numerics_of(exact), .mesh = mesh});
    try {
      if (mesh.sampler) {
        model.declare({.numerics = numerics_of(exact), .mesh = *mesh.sampler});
      }
    } catch (const InputError& error) {
      refuse("--sampler-tp is the sampler's --tp, and ", error.what());
    }
  }
}

}  // namespace

void bind_parallel(py::module_& module) {
  py::class_<ParallelLayout>(module, "Layout")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, bool, bool, bool, int64_t, int64_t>(),
           py::kw_only(), "dp"_a = 1, "tp"_a = 1, "cp"_a = 1, "pp"_a = 1, "sp"_a = false,
           "fsdp"_a = false, "overlap_grad_reduce"_a = false, "ep"_a = 1, "sampler_tp"_a = 0)
      .def("groups_of", &ParallelLayout::groups_of, "rank"_a);
  py::class_<Mesh>(module, "Mesh")
      .def(py::init<>())
      .def(py::init(&make_mesh), "layout"_a, "rank"_a, "process_groups"_a)
      .def_property_readonly("is_first", [](const Mesh& self) { return self.world.is_first(); })
      .def_property_readonly(
          "gives_rewards",
          [](const Mesh& self) { return leads_replica(self.sampler ? *self.sampler : self); })
      .def_property_readonly("ranks", [](const Mesh& self) { return self.world.size(); })
      .def(
          "any", [](const Mesh& self, bool own) { return self.world.any(own); }, "own"_a,
          WithoutGil())
      .def("share", share, "message"_a, "Every rank's message.")
      .def("together", together, "task"_a, WithoutGil(),
           "If any rank's task raises, all ranks raise SharedFailure or Interrupted.");
  module.def("connect", connect, "name"_a, "process_group"_a, "rank"_a, "size"_a, "device"_a,
             "bytes"_a, py::kw_only(), "all_to_all"_a, "pipeline"_a, WithoutGil());
  py::class_<Lifeline>(module, "Lifeline")
      .def(py::init<const std::map<int64_t, int>&>(), "sockets"_a)
      .def("report", &Lifeline::report, "cause"_a)
      .def("cause", cause_of_failure, "seconds"_a)
      .def("close", &Lifeline::close);
  module.def("check_layout", check_layout, "folder"_a, "layout"_a, "exact"_a);
}

}  // namespace inphase::bindings
