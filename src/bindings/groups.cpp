#include "bindings/bindings.h"
#include "rl/rollout_metrics.h"

namespace inphase::bindings {

using namespace pybind11::literals;

void bind_groups(py::module_& module) {
  py::class_<Grade>(module, "Grade")
      .def(py::init<double, bool, std::vector<float>, std::string, bool>(), "reward"_a,
           "removed"_a = false, "teacher_logprobs"_a = std::vector<float>(), "extras"_a = "",
           "repetitive"_a = false)
      .def_readonly("reward", &Grade::reward)
      .def_readonly("removed", &Grade::removed)
      .def_readonly("teacher_logprobs", &Grade::teacher_logprobs)
      .def_readonly("extras", &Grade::extras);

  py::class_<Sample>(module, "Sample")
      .def(py::init([](Tokens prompt, Reply reply, int64_t member, std::vector<uint8_t> loss_mask,
                       Grade grade, std::vector<int32_t> versions, Images images,
                       std::vector<Constraint> constraints) {
             return Sample{.prompt = std::move(prompt),
                           .reply = std::move(reply),
                           .member = member,
                           .versions = std::move(versions),
                           .loss_mask = std::move(loss_mask),
                           .grade = std::move(grade),
                           .images = std::move(images),
                           .constraints = std::move(constraints)};
           }),
           "prompt"_a, "reply"_a, "member"_a, "loss_mask"_a, "grade"_a,
           "versions"_a = std::vector<int32_t>(), "images"_a = Images(),
           "constraints"_a = std::vector<Constraint>())
      .def_readonly("images", &Sample::images)
      .def_readonly("prompt", &Sample::prompt)
      .def_readonly("reply", &Sample::reply)
      .def_readonly("member", &Sample::member)
      .def_readonly("versions", &Sample::versions)
      .def_readonly("loss_mask", &Sample::loss_mask)
      .def_readonly("grade", &Sample::grade);

  py::class_<Group>(module, "Group")
      .def(py::init<int64_t, int64_t, Tokens, int64_t, std::vector<Sample>>(), "id"_a, "row"_a,
           "prompt"_a, "max_new_tokens"_a, "samples"_a = std::vector<Sample>())
      .def_readonly("id", &Group::id)
      .def_readonly("images", &Group::images)
      .def_readonly("grammar", &Group::grammar)
      .def_readonly("row", &Group::row)
      .def_readonly("prompt", &Group::prompt)
      .def_readonly("max_new_tokens", &Group::max_new_tokens)
      .def_readonly("samples", &Group::samples);

  py::class_<Verdict>(module, "Verdict")
      .def(py::init<int64_t, std::vector<Grade>, std::string, Metrics>(), "id"_a, "grades"_a,
           "drop_reason"_a = "", "counts"_a = Metrics())
      .def_readonly("id", &Verdict::id)
      .def_readonly("grades", &Verdict::grades)
      .def_readonly("counts", &Verdict::counts);

  py::class_<Review>(module, "Review")
      .def(py::init<std::vector<bool>, std::vector<double>, std::vector<double>>(), "removed"_a,
           "rewards"_a, "shaped_rewards"_a)
      .def("__reduce__", [](const Review& self) {
        return py::make_tuple(py::type::of<Review>(),
                              py::make_tuple(self.removed, self.rewards, self.shaped_rewards));
      });

  module.def("pass_rates", pass_rates, "groups"_a);
}

}  // namespace inphase::bindings
