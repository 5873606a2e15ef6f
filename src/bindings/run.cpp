#include "rl/run.h"

#include "bindings/bindings.h"
#include "core/device.h"
#include "core/error.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;

/// Reads the attributes of Python's options object.
class OptionReader {
 public:
  explicit OptionReader(py::handle options) : options_(options) {}

  template <typename T>
  T get(const char* name) const {
    return options_.attr(name).cast<T>();
  }

  template <typename T>
  T choose(const char* name, const std::map<std::string, T>& choices) const {
    const auto value = get<std::string>(name);
    require(choices.contains(value), "unknown ", name, " '", value, "'");
    return choices.at(value);
  }

 private:
  py::handle options_;
};

OptimizerOptions read_optimizer(const OptionReader& read) {
  using Kind = OptimizerOptions::Kind;
  return {
      .kind = read.choose<Kind>("optimizer", {{"adamw", Kind::kAdamW}, {"sgd", Kind::kSgd}}),
      .beta1 = read.get<double>("adam_beta1"),
      .beta2 = read.get<double>("adam_beta2"),
      .eps = read.get<double>("adam_eps"),
      .weight_decay = read.get<double>("weight_decay"),
      .clip_grad = read.get<double>("clip_grad"),
      .moment_dtype = parse_dtype(read.get<std::string>("moment_dtype")),
      .seed = read.get<uint64_t>("seed"),
      .on_host = read.get<bool>("optimizer_on_host"),
  };
}

Schedule read_schedule(const OptionReader& read) {
  using Kind = Schedule::Kind;
  return {
      .kind = read.choose<Kind>(
          "lr_schedule",
          {{"constant", Kind::kConstant}, {"linear", Kind::kLinear}, {"cosine", Kind::kCosine}}),
      .lr = read.get<double>("lr"),
      .min_lr = read.get<double>("min_lr"),
      .warmup_steps = read.get<int64_t>("warmup_steps"),
  };
}

PolicyLossOptions read_policy_loss(const OptionReader& read) {
  return {
      .clip_low = read.get<double>("eps_clip"),
      .clip_high = read.get<double>("eps_clip_high"),
      .kl_coef = read.get<double>("kl_loss_coef"),
      .kl_estimator =
          read.choose<KlEstimator>("kl_loss_type", {{"k1", KlEstimator::kK1},
                                                    {"k2", KlEstimator::kK2},
                                                    {"k3", KlEstimator::kK3},
                                                    {"low_var_kl", KlEstimator::kLowVariance}}),
      .entropy_coef = read.get<double>("entropy_coef"),
  };
}

Tuning read_tuning(const OptionReader& read) {
  Tuning tuning = {.balance_loss_coef = read.get<double>("balance_loss_coef"),
                   .selection_bias_rate = read.get<double>("selection_bias_rate"),
                   .indexer_loss_coef = read.get<double>("indexer_loss_coef")};
  tuning.set_quantisation(read.get<std::string>("quantization"),
                          read.get<int64_t>("int4_group_size"));
  return tuning;
}

LoadOptions read_load_options(const OptionReader& read, Mesh mesh) {
  return {
      .device = parse_device(read.get<std::string>("device")),
      .dtype = parse_dtype(read.get<std::string>("dtype")),
      .numerics = numerics_of(read.get<bool>("exact")),
      .lora = {.rank = read.get<int64_t>("lora_rank"),
               .alpha = read.get<std::optional<double>>("lora_alpha").value_or(0),
               .targets = read.get<std::vector<std::string>>("lora_targets")},
      .lora_seed = read.get<uint64_t>("seed"),
      .adapter = read.get<std::optional<std::string>>("adapter").value_or(""),
      .mesh = std::move(mesh),
      .tuning = read_tuning(read),
  };
}

std::unique_ptr<Run> make_run(const std::string& model_folder, const std::string& out,
                              py::handle options, const SamplingOptions& sampling, int64_t steps,
                              int64_t row_count, const std::string& notes,
                              const std::string& model_name, const Mesh& mesh) {
  using Algorithm = RunOptions::Algorithm;
  const OptionReader read(options);
  RunOptions run = {
      .model_folder = model_folder,
      .model_name = model_name,
      .out = out,
      .load = read_load_options(read, mesh),
      .random_weights = read.get<bool>("random_weights"),
      .seed = read.get<uint64_t>("seed"),
      .algorithm = read.choose<Algorithm>("algorithm",
                                          {{"grpo", Algorithm::kGrpo}, {"sft", Algorithm::kSft}}),
      .steps = steps,
      .row_count = row_count,
      .batch_size = read.get<int64_t>("batch_size"),
      .shuffle = read.get<bool>("shuffle"),
      .microbatch_tokens = read.get<int64_t>("microbatch_tokens"),
      .recompute = parse_recompute(read.get<std::string>("recompute")),
      .loss_mean = read.choose<LossMean>(
          "loss_mean", {{"token", LossMean::kToken}, {"sequence", LossMean::kSequence}}),
      .optimizer = read_optimizer(read),
      .schedule = read_schedule(read),
      .sampling = sampling,
      .policy_loss = read_policy_loss(read),
      .std_normalization = read.get<bool>("std_normalization"),
      .share_prompts = read.get<bool>("share_prompts"),
      .routing_replay = read.get<bool>("routing_replay"),
      .updates_per_step = read.get<int64_t>("updates_per_step"),
      .save_every = read.get<int64_t>("save_every"),
      .keep_checkpoints = read.get<int64_t>("keep_checkpoints"),
      .notes = notes,
  };
  const py::gil_scoped_release no_gil;
  return std::make_unique<Run>(std::move(run));
}

/// A method of `object` as a function that takes the GIL for the length of each call.
template <typename Result>
auto method(py::handle object, const char* name) {
  return [object, name](const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    try {
      return object.attr(name)(arguments...).template cast<Result>();
    } catch (const py::error_already_set& error) {
      // Other ranks must learn that this is a stop, and no failure.
      if (error.matches(py::module_::import("inphase._engine").attr("Interrupted"))) {
        throw Interrupted();
      }
      throw;
    }
  };
}

bool run_with_hooks(Run& run, py::handle hooks) {
  const py::object should_stop = hooks.attr("should_stop");
  const py::gil_scoped_release no_gil;
  return run.run({
      .rows = method<std::vector<Row>>(hooks, "rows"),
      .rewards = method<std::vector<double>>(hooks, "rewards"),
      .after_step = method<void>(hooks, "after_step"),
      .should_stop = stop_check(should_stop),
  });
}

ModelFolder starting_model(const Checkpoint& checkpoint, const std::string& folder) {
  const bool config_only = checkpoint.state().random_weights;
  return ModelFolder(folder, config_only ? std::optional<uint64_t>(0) : std::nullopt);
}

void export_checkpoint(const std::string& path, const std::string& model_folder,
                       const std::string& folder, const std::string& dtype) {
  const Checkpoint checkpoint(path);
  checkpoint.export_to(folder, starting_model(checkpoint, model_folder), {.dtype = dtype});
}

void export_adapter(const std::string& path, const std::string& model_folder,
                    const std::string& folder, const std::string& model_name) {
  const Checkpoint checkpoint(path);
  const std::optional<Adapter> adapter = checkpoint.adapter();
  if (!adapter) {
    refuse(path, " holds no adapter, because its run trained the whole model");
  }
  require_vacant(folder);
  adapter->write(folder, starting_model(checkpoint, model_folder).prefix(), model_name);
}

}  // namespace

void bind_run(py::module_& module) {
  py::class_<Run>(module, "Run")
      .def(py::init(&make_run), "model_folder"_a, "out"_a, "options"_a, "sampling"_a, "steps"_a,
           "row_count"_a, "notes"_a, "model_name"_a = "", "mesh"_a = Mesh())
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
      "latest_checkpoint", [](const std::string& out) { return Checkpoint::latest(out); }, "out"_a);
  module.def("export_checkpoint", export_checkpoint, "checkpoint"_a, "model_folder"_a, "folder"_a,
             "dtype"_a = "", WithoutGil());
  module.def("export_adapter", export_adapter, "checkpoint"_a, "model_folder"_a, "folder"_a,
             "model_name"_a, WithoutGil());
}

}  // namespace inphase::bindings
