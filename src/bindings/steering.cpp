// Grammars, which Python compiles, and a request's penalties and biases.

#include "bindings/bindings.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

/// An object that any thread may let go of, with the GIL or without.
std::shared_ptr<py::object> share_object(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

/// Calls the methods `start` and `advance` of `inphase.hf.grammars.Grammars`.
class PythonGrammars : public Grammars {
 public:
  explicit PythonGrammars(py::object owner) : owner_(share_object(std::move(owner))) {}

  Tensor advance(const std::vector<Move>& moves) const override {
    const py::gil_scoped_acquire gil;
    py::list states;
    py::list tokens;
    for (const auto& [matcher, unseen] : moves) {
      if (!matcher->state) {
        matcher->state = share_object(owner_->attr("start")(matcher->grammar));
      }
      states.append(*std::static_pointer_cast<py::object>(matcher->state));
      tokens.append(py::cast(unseen));
    }
    using Result = std::pair<Tensor, std::vector<std::string>>;
    const auto [masks, failures] = owner_->attr("advance")(states, tokens).cast<Result>();
    for (size_t index = 0; index < moves.size(); ++index) {
      moves[index].matcher->failure = failures.at(index);
    }
    return masks;
  }

 private:
  std::shared_ptr<py::object> owner_;
};

}  // namespace

void bind_steering(py::module_& module) {
  py::class_<Constraint>(module, "Constraint")
      .def(py::init<int64_t, int64_t, std::string>(), "first_token"_a, "tokens"_a, "grammar"_a);

  py::class_<Grammars, std::shared_ptr<Grammars>>(module, "Grammars")
      .def(py::init([](py::object owner) -> std::shared_ptr<Grammars> {
             return std::make_shared<PythonGrammars>(std::move(owner));
           }),
           "owner"_a);

  py::class_<Steering, std::shared_ptr<Steering>>(module, "Steering")
      .def(py::init<std::map<int32_t, float>, float, float, float, float, int64_t>(), py::kw_only(),
           "logit_bias"_a = std::map<int32_t, float>(), "repetition_penalty"_a = 1.0,
           "frequency_penalty"_a = 0.0, "presence_penalty"_a = 0.0, "min_p"_a = 0.0,
           "top_logprobs"_a = 0);
}

}  // namespace inphase::bindings
