#include "bindings/run_options.h"

#include "core/device.h"

namespace inphase::bindings {
namespace {

/// Reads the attributes of Python's options object.
class OptionReader {
 public:
  explicit OptionReader(py::handle options) : options_(options) {}

  template <typename T>
  T get(const char* name) const {
    return options_.attr(name).cast<T>();
  }

  bool has(const char* name) const { return !options_.attr(name).is_none(); }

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

CorrectionOptions read_correction(const OptionReader& read) {
  using Level = CorrectionOptions::Level;
  using Mode = CorrectionOptions::Mode;
  const auto bounds = [&](const char* level, const char* low, const char* high) {
    const std::map<std::string, Level> levels = {
        {"token", Level::kToken}, {"sequence", Level::kSequence}, {"geometric", Level::kGeometric}};
    return CorrectionOptions::Bounds{read.choose(level, levels), read.get<double>(low),
                                     read.get<double>(high)};
  };
  CorrectionOptions options = {
      .mode = read.choose<Mode>(
          "correction", {{"none", Mode::kNone}, {"clip", Mode::kClip}, {"mask", Mode::kMask}}),
      .bounds = bounds("correction_level", "correction_low", "correction_high"),
      .normalize = read.get<bool>("correction_normalize"),
      .veto_below = read.get<double>("veto_below"),
  };
  if (read.get<std::string>("reject") != "none") {
    options.rejection = bounds("reject", "reject_low", "reject_high");
  }
  return options;
}

PolicyLossOptions::Kind read_loss_kind(const OptionReader& read) {
  using Kind = PolicyLossOptions::Kind;
  const auto algorithm = read.get<std::string>("algorithm");
  if (algorithm == "gspo") {
    return Kind::kSequenceRatio;
  }
  return algorithm == "cispo" ? Kind::kClippedWeight : Kind::kTokenRatio;
}

PolicyLossOptions read_policy_loss(const OptionReader& read) {
  return {
      .kind = read_loss_kind(read),
      .clip_low = read.get<double>("eps_clip"),
      .clip_high = read.get<double>("eps_clip_high"),
      .dual_clip = read.get<std::optional<double>>("eps_clip_c"),
      .kl_coef = read.get<double>("kl_loss_coef"),
      .kl_estimator =
          read.choose<KlEstimator>("kl_loss_type", {{"k1", KlEstimator::kK1},
                                                    {"k2", KlEstimator::kK2},
                                                    {"k3", KlEstimator::kK3},
                                                    {"low_var_kl", KlEstimator::kLowVariance}}),
      .unbiased_kl = read.get<bool>("unbiased_kl"),
      .entropy_coef = read.get<double>("entropy_coef"),
      .old_is_sampled = read.get<bool>("use_rollout_logprobs"),
      .correction = read_correction(read),
      .opsm_delta = read.get<std::optional<double>>("opsm_delta"),
  };
}

Tuning read_tuning(const OptionReader& read) {
  Tuning tuning = {
      .balance_loss_coef = read.get<std::optional<double>>("balance_loss_coef").value_or(0),
      .selection_bias_rate = read.get<double>("selection_bias_rate"),
      .indexer_loss_coef = read.get<double>("indexer_loss_coef"),
      .predictor_loss_coef = read.get<double>("mtp_loss_coef")};
  tuning.has_predictor =
      tuning.predictor_loss_coef > 0 || read.get<std::string>("speculate") == "mtp";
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

CollectOptions read_collection(const OptionReader& read) {
  return {
      .over_sampling = read.get<int64_t>("over_sampling"),
      .filters = read.has("dynamic_filter"),
      .partial = read.get<bool>("partial_rollout"),
      .mask_older_tokens = read.get<bool>("mask_older_tokens"),
      .steps_ahead = read.get<int64_t>("sample_ahead"),
      .max_staleness = read.get<std::optional<int64_t>>("max_staleness"),
  };
}

AdvantageOptions read_advantages(const OptionReader& read) {
  using Estimator = AdvantageOptions::Estimator;
  const std::map<std::string, Estimator> estimators = {
      {"grpo", Estimator::kGroup},
      {"gspo", Estimator::kGroup},
      {"cispo", Estimator::kGroup},
      {"rloo", Estimator::kLeaveOneOut},
      {"reinforce++", Estimator::kReturns},
      {"reinforce++-baseline", Estimator::kGroupMeanBaseline},
      {"ppo", Estimator::kCritic},
      {"distill", Estimator::kNone},
      {"sft", Estimator::kNone},
  };
  return {
      .estimator = read.choose("algorithm", estimators),
      .subtract_mean = read.get<bool>("reward_normalization"),
      .divide_by_deviation = read.get<bool>("std_normalization"),
      .kl_coef = read.get<double>("kl_coef"),
      .gamma = read.get<double>("gamma"),
      .lambda = read.get<double>("gae_lambda"),
      .distill_coef =
          read.has("teacher") ? std::optional(read.get<double>("distill_coef")) : std::nullopt,
      .whiten = read.get<bool>("whiten_advantages"),
  };
}

}  // namespace

RunOptions read_run_options(py::handle options, SamplingOptions sampling, Mesh mesh) {
  const OptionReader read(options);
  const bool supervised = read.get<std::string>("algorithm") == "sft";
  sampling.keep_routes = read.get<bool>("routing_replay");
  return {
      .load = read_load_options(read, std::move(mesh)),
      .random_weights = read.get<bool>("random_weights"),
      .seed = read.get<uint64_t>("seed"),
      .supervised = supervised,
      .batch_size = read.get<int64_t>("batch_size"),
      .shuffle = read.get<bool>("shuffle"),
      .microbatch_tokens = read.get<int64_t>("microbatch_tokens"),
      .recompute = parse_recompute(read.get<std::string>("recompute")),
      .loss_mean = read.choose<LossMean>(
          "loss_mean", {{"token", LossMean::kToken}, {"sequence", LossMean::kSequence}}),
      .optimizer = read_optimizer(read),
      .schedule = read_schedule(read),
      .sampling = std::move(sampling),
      .collect = supervised ? CollectOptions() : read_collection(read),
      .advantages = read_advantages(read),
      .policy_loss = read_policy_loss(read),
      .critic = {.lr =
                     read.get<std::optional<double>>("critic_lr").value_or(read.get<double>("lr")),
                 .value_clip = read.get<double>("value_clip"),
                 .warmup_steps = read.get<int64_t>("critic_warmup_steps")},
      .share_prompts = read.get<bool>("share_prompts"),
      .updates_per_step = read.get<int64_t>("updates_per_step"),
      .save_every = read.get<int64_t>("save_every"),
      .save_seconds = 60 * read.get<double>("save_minutes"),
      .keep_checkpoints = read.get<int64_t>("keep_checkpoints"),
  };
}

}  // namespace inphase::bindings
