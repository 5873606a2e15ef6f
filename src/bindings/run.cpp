#include "rl/run.h"

#include "bindings/conversation.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

std::unique_ptr<Run> make_run(const std::string& model_folder, const std::string& out,
                              py::handle options, const SamplingOptions& sampling, int64_t steps,
                              int64_t row_count, const std::string& metadata,
                              const std::string& model_name, const Mesh& mesh,
                              const std::string& teacher_folder, const ExportFiles& export_files,
                              const std::vector<std::pair<int64_t, double>>& sets) {
  RunOptions run(as_options(options), {.model_folder = model_folder,
                                       .model_name = model_name,
                                       .teacher_folder = teacher_folder,
                                       .out = out,
                                       .mesh = mesh,
                                       .sampling = sampling,
                                       .steps = steps,
                                       .row_count = row_count,
                                       .metadata = metadata,
                                       .export_files = export_files});
  for (const auto& [rows, weight] : sets) {
    run.sets.push_back({rows, weight});
  }
  const py::gil_scoped_release no_gil;
  return std::make_unique<Run>(std::move(run));
}

/// Binds a hook to the method `name`, unless that is missing or None.
template <typename Result, typename... Arguments>
void connect(std::function<Result(Arguments...)>& hook, py::handle object, const char* name) {
  if (!py::getattr(object, name, py::none()).is_none()) {
    hook = method<Result>(object, name);
  }
}

RolloutHooks hooks_of(py::handle object) {
  RolloutHooks hooks = {.should_stop = [object] {
    const py::gil_scoped_acquire gil;
    return stop_check(object.attr("should_stop"))();
  }};
  connect(hooks.rows, object, "rows");
  connect(hooks.submit, object, "submit");
  connect(hooks.withdraw, object, "withdraw");
  connect(hooks.verdicts, object, "verdicts");
  connect(hooks.choose_buffered, object, "choose_buffered");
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
  return hooks;
}

/// The sampling stage of a run. It outlives a step, because rewards may be computed across steps.
class RolloutStage {
 public:
  RolloutStage(Run& run, py::handle hooks)
      : run_(run),
        hooks_(hooks_of(hooks)),
        rewards_(run.trainer().policy().sampling_mesh(), hooks_) {}

  Collected collect() { return run_.collect(hooks_, rewards_); }

 private:
  Run& run_;
  RolloutHooks hooks_;
  RewardQueue rewards_;
};

std::unique_ptr<PolicyUpdate> policy_update(Run& run, Collected& collected,
                                            const std::optional<Review>& review,
                                            std::optional<int64_t> recorded_groups,
                                            bool shows_values) {
  const Shown shown = {recorded_groups.value_or(std::ssize(collected.groups)), shows_values};
  return run.policy_update(std::move(collected.groups), review.value_or(Review()), shown);
}

std::vector<int64_t> ids_of(const Collected& collected) {
  std::vector<int64_t> ids(collected.groups.size());
  std::ranges::transform(collected.groups, ids.begin(), &Group::id);
  return ids;
}

void find_advantages(PolicyUpdate& update, const std::optional<PerTarget>& given) {
  update.find_advantages(
      given ? std::optional(Advantages{given->at("advantages"), given->at("returns")})
            : std::nullopt);
}

void bind_algorithms(py::module_& module) {
  py::class_<Algorithm>(module, "Algorithm")
      .def_readonly("name", &Algorithm::name)
      .def_property_readonly("compares",
                             [](const Algorithm& self) { return self.baseline != nullptr; })
      .def_readonly("uses_rewards", &Algorithm::uses_rewards)
      .def_readonly("has_critic", &Algorithm::has_critic)
      .def_readonly("whitens", &Algorithm::whitens)
      .def_readonly("options", &Algorithm::options);
  module.def("algorithms", all_algorithms);
}

void bind_updates(py::module_& module) {
  py::class_<LossGradient>(module, "LossGradient")
      .def(py::init<Tensor, std::optional<Tensor>, Metrics>(), "d_logprobs"_a, "d_entropy"_a,
           "metrics"_a);
  py::class_<SupervisedUpdate>(module, "SupervisedUpdate")
      .def("rows", &SupervisedUpdate::rows, WithoutGil())
      .def("forward", &SupervisedUpdate::forward, WithoutGil())
      .def("update_policy", &SupervisedUpdate::update_policy, "custom"_a, WithoutGil());
  py::class_<PolicyUpdate>(module, "PolicyUpdate")
      .def("find_advantages", find_advantages, "given"_a, WithoutGil())
      .def_property_readonly("minibatches", &PolicyUpdate::minibatches)
      .def_property_readonly("trains_policy", &PolicyUpdate::trains_policy)
      .def("update_critic", &PolicyUpdate::update_critic, "minibatch"_a, WithoutGil())
      .def("update_policy", &PolicyUpdate::update_policy, "minibatch"_a, "custom"_a, WithoutGil())
      .def("metrics", &PolicyUpdate::metrics, WithoutGil())
      .def("recorded_groups", &PolicyUpdate::recorded_groups)
      .def("samples", &PolicyUpdate::samples, "minibatch"_a = py::none())
      .def("rewards", &PolicyUpdate::rewards, "minibatch"_a = py::none())
      .def("known_values", &PolicyUpdate::known_values, "minibatch"_a = py::none(), WithoutGil())
      .def("forward", &PolicyUpdate::forward, "minibatch"_a, WithoutGil())
      .def("mean_advantages", &PolicyUpdate::mean_advantages, WithoutGil());
}

}  // namespace

void bind_run(py::module_& module) {
  bind_algorithms(module);
  bind_updates(module);
  py::class_<Collected>(module, "Collected")
      .def("ids", ids_of)
      .def_readonly("metrics", &Collected::metrics);

  using KeepsRun = py::keep_alive<0, 1>;
  py::class_<Run>(module, "Run")
      .def(py::init(&make_run), "model_folder"_a, "out"_a, "options"_a, "sampling"_a, "steps"_a,
           "row_count"_a, "metadata"_a, "model_name"_a = "", "mesh"_a = Mesh(),
           "teacher_folder"_a = "", "export_files"_a = ExportFiles(),
           "sets"_a = std::vector<std::pair<int64_t, double>>())
      .def_property_readonly("remarks", &Run::remarks)
      .def_property_readonly("step", &Run::step)
      .def_property_readonly("steps", [](const Run& self) { return self.options().steps; })
      .def_property_readonly("mesh", [](const Run& self) { return self.options().mesh; })
      .def_property_readonly("is_supervised",
                             [](const Run& self) { return self.options().algorithm == nullptr; })
      .def_property_readonly(
          "model", [](Run& self) -> Policy& { return self.trainer().policy(); },
          py::return_value_policy::reference_internal)
      .def("begin_step", &Run::begin_step, WithoutGil())
      .def("take_rows", &Run::take_rows)
      .def("upcoming_rows", &Run::upcoming_rows)
      .def("supervised_update", &Run::supervised_update, "rows"_a, KeepsRun(), WithoutGil())
      .def(
          "gather_groups",
          [](const Run& self, const Collected& collected) {
            return gather_groups(self.options().mesh, collected.groups);
          },
          "collected"_a, WithoutGil())
      .def("policy_update", policy_update, "collected"_a, "review"_a, "recorded_groups"_a,
           "shows_values"_a, KeepsRun(), WithoutGil())
      .def("end_step", &Run::end_step, "metrics"_a, WithoutGil())
      .def("save_if_due", &Run::save_if_due, "metrics"_a, WithoutGil())
      .def("save", &Run::save, WithoutGil())
      .def("export_results", &Run::export_results, WithoutGil());

  py::class_<RolloutStage>(module, "RolloutStage")
      .def(py::init<Run&, py::handle>(), "run"_a, "hooks"_a, py::keep_alive<1, 2>(),
           py::keep_alive<1, 3>())
      .def("collect", &RolloutStage::collect, WithoutGil());
}

}  // namespace inphase::bindings
