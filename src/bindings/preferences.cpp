#include "bindings/bindings.h"
#include "rl/run.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

/// The starting model of a run, for as long as Python holds it.
struct Reference {
  std::shared_ptr<const Model> model;
};

const PreferenceOptions& preference_options(const Run& run) {
  const std::optional<PreferenceOptions>& options = run.options().preferences;
  if (!options) {
    refuse("this run does not learn from preferences");
  }
  return *options;
}

/// The stages of a run on preferences.
struct PreferenceStage {
  Run& run;
  PreferenceOptions options;
};

}  // namespace

void bind_preferences(py::module_& module) {
  py::class_<Preference>(module, "Preference")
      .def(py::init<std::vector<Row>, bool, double>(), "replies"_a, "desirable"_a = true,
           "margin"_a = 0.0);
  const py::class_<Reference> reference(module, "Reference");
  py::class_<PreferenceBatch>(module, "PreferenceBatch")
      .def(
          "score",
          [](const PreferenceBatch& self, const Reference& with) {
            return self.score(*with.model);
          },
          "reference"_a, WithoutGil())
      .def("evaluate", &PreferenceBatch::evaluate, "reference_scores"_a, WithoutGil());

  using KeepsStage = py::keep_alive<0, 1>;
  py::class_<PreferenceStage>(module, "PreferenceStage")
      .def(py::init([](Run& run) {
             return PreferenceStage{run, preference_options(run)};
           }),
           "run"_a, py::keep_alive<1, 2>())
      .def_property_readonly(
          "has_reference", [](const PreferenceStage& self) { return self.options.has_reference(); })
      .def_property_readonly("keeps_reference",
                             [](const PreferenceStage& self) { return self.run.keeps_reference(); })
      .def(
          "reference", [](PreferenceStage& self) { return Reference{self.run.reference()}; },
          KeepsStage(), WithoutGil())
      .def(
          "rows_ahead",
          [](PreferenceStage& self, int64_t steps) { return self.run.rows_ahead(steps); },
          "steps"_a)
      .def(
          "places_to_read",
          [](const PreferenceStage& self, int64_t count) {
            return PreferenceBatch::places_to_read(self.run.options().mesh, self.options, count);
          },
          "count"_a)
      .def(
          "batch",
          [](PreferenceStage& self, std::vector<Preference> read, int64_t count) {
            return std::make_unique<PreferenceBatch>(self.run.trainer(), self.options,
                                                     std::move(read), count);
          },
          "read"_a, "count"_a, KeepsStage(), WithoutGil())
      .def(
          "update",
          [](PreferenceStage& self, PreferenceBatch& batch, const std::optional<Tensor>& scores) {
            return self.run.preference_update(batch, scores);
          },
          "batch"_a, "reference_scores"_a, WithoutGil());
}

}  // namespace inphase::bindings
