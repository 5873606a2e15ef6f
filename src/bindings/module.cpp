#include "bindings/bindings.h"
#include "core/device.h"
#include "ops/fused_gemms.h"

namespace inphase::bindings {
namespace {

void add_exception(py::module_& module, const char* name, PyObject* base) {
  const std::string qualified = c10::str("inphase._engine.", name);
  module.attr(name) =
      py::reinterpret_steal<py::object>(PyErr_NewException(qualified.c_str(), base, nullptr));
}

Json as_json(py::handle value) {
  if (value.is_none()) {
    return {};
  }
  if (py::isinstance<py::bool_>(value)) {
    return value.cast<bool>();
  }
  if (py::isinstance<py::int_>(value)) {
    return value.cast<int64_t>();
  }
  if (py::isinstance<py::float_>(value)) {
    return value.cast<double>();
  }
  if (py::isinstance<py::str>(value)) {
    return std::string(py::bytes(value.attr("encode")("utf-8", "surrogateescape")));
  }
  if (!py::isinstance<py::tuple>(value) && !py::isinstance<py::list>(value)) {
    return true;
  }
  Json items = Json::array();
  for (const py::handle item : value) {
    items.push_back(as_json(item));
  }
  return items;
}

}  // namespace

Options as_options(py::handle object) {
  Json values = Json::object();
  for (const auto& [name, value] : py::dict(object.attr("__dict__"))) {
    const auto key = name.cast<std::string>();
    values[key] = key == "host_shares" && !value.is_none()
                      ? Json(value.cast<std::map<std::string, double>>())
                      : as_json(value);
  }
  return Options(std::move(values));
}

std::vector<Prompt> as_prompts(const std::vector<Row>& rows) {
  std::vector<Prompt> prompts;
  prompts.reserve(rows.size());
  for (const Row& row : rows) {
    prompts.push_back({.tokens = row.tokens,
                       .max_new_tokens = row.max_new_tokens,
                       .images = row.images,
                       .grammar = row.grammar});
  }
  return prompts;
}

std::function<bool()> stop_check(py::handle callback) {
  return [callback] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
    return !callback.is_none() && callback().cast<bool>();
  };
}

PYBIND11_MODULE(_engine, module) {
  add_exception(module, "InputError", PyExc_ValueError);
  add_exception(module, "DamagedCheckpoint", module.attr("InputError").ptr());
  add_exception(module, "SharedFailure", module.attr("InputError").ptr());
  add_exception(module, "Diverged", PyExc_RuntimeError);
  // A call that raises one of these has ended midway, so the ranks are out of step.
  add_exception(module, "EngineError", PyExc_RuntimeError);
  add_exception(module, "OutOfMemory", module.attr("EngineError").ptr());
  add_exception(module, "RanksLost", module.attr("EngineError").ptr());
  add_exception(module, "Interrupted", PyExc_Exception);
  py::register_local_exception_translator(translate_exception);

  module.def("check_device", [](const std::string& name) { parse_device(name); });
  module.attr("HAS_CUDA_KERNELS") = kCudaBuilt;
  module.def("uses_hopper_kernels", [] {
    if constexpr (kCudaBuilt) {
      parse_device("cuda");
      return ops::cuda::has_fused_gemms();
    }
    return false;
  });
  bind_parallel(module);
  bind_steering(module);
  bind_model(module);
  bind_groups(module);
  bind_adapter_weights(module);
  bind_service(module);
  bind_checkpoint(module);
  bind_run(module);
  bind_preferences(module);
  bind_ops(module);
  bind_trainer(module);
  bind_adapter_training(module);
  bind_plan(module);
}

}  // namespace inphase::bindings
