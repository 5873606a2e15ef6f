#include "checkpoint/adapter.h"

#include <cmath>
#include <ranges>

#include "checkpoint/peft_experts.h"
#include "core/error.h"

namespace inphase {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kTensorsFile = "adapter_model.safetensors";
constexpr const char* kPeftPrefix = "base_model.model.";
constexpr const char* kSavedHead = "base_model.model.lm_head.base_layer.weight";

bool is_score(const std::string& name) {
  return name == kScoreName || name == c10::str(kPeftPrefix, kScoreName);
}

bool is_factor(const std::string& name) {
  return name.ends_with(kLoraDown) || name.ends_with(kLoraUp);
}

/// The name of a trunk tensor's module, without the prefix, which differs between transformers'
/// model classes. Empty for a tensor outside the trunk, but for the head's factors.
std::string module_of(const std::string& name) {
  // Qwen4 mixes its streams once more after the last layer.
  const size_t begin = std::min(name.find("layers."), name.find("hyper_connection_mixer."));
  const size_t end = is_factor(name) ? name.size() - kLoraDown.size() : name.rfind('.');
  if (is_factor(name) && names_module(kHeadModule, name.substr(0, end))) {
    return kHeadModule;
  }
  return begin < end ? name.substr(begin, end - begin) : "";
}

void refuse_variants(const Json& config, const Path& path) {
  require(config.value("peft_type", Json()) == "LORA", path.string(),
          " is not a LoRA adapter: its peft_type is not LORA");
  for (const char* key : {"use_dora", "use_qalora", "rank_pattern", "alpha_pattern",
                          "layer_replication", "alora_invocation_tokens"}) {
    const Json value = config.value(key, Json());
    require(value.empty() || value == false, path.string(), " sets ", key,
            ", but only plain LoRA with one rank and alpha is supported");
  }
  const Json start = config.value("init_lora_weights", Json());
  require(!start.is_string() || start == "gaussian" || start == "eva" || start == "orthogonal",
          path.string(), " sets init_lora_weights to ", start.dump(),
          ", which changes the base model too; convert it to plain LoRA with peft first");
}

}  // namespace

void Adapter::add(const std::string& name, const Tensor& values) {
  const Tensor own = values.to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  if (is_score(name)) {
    score_ = own;
    return;
  }
  Factors& factors = modules_[module_of(name)];
  (name.ends_with(kLoraDown) ? factors.down : factors.up) = own;
}

Adapter Adapter::among(const std::vector<std::string>& names,
                       const std::function<Tensor(const std::string&)>& read, double alpha,
                       const Path& source) {
  Adapter adapter;
  adapter.alpha_ = alpha;
  for (const std::string& name : names) {
    if (is_factor(name) || is_score(name)) {
      const Tensor values = read(name);
      require_finite(values, source.string(), name);
      adapter.add(name, values);
    }
  }
  require(!adapter.modules_.empty(), source.string(), " holds no LoRA weights");
  for (const auto& [module, factors] : adapter.modules_) {
    const auto& [down, up] = factors;
    require(down.defined() && up.defined(), source.string(), " lacks lora_A or lora_B of ", module);
    const int64_t rank = down.dim() == 2 && up.dim() == 2 ? adapter.rank() : 0;
    require(rank > 0 && up.size(1) == rank &&
                (is_of_experts(module) ? down.size(0) % rank == 0 : down.size(0) == rank),
            source.string(), ": the factors of ", module, " have the shapes ", down.sizes(),
            " and ", up.sizes(), ", but all must be matrices of one rank");
  }
  return adapter;
}

Adapter Adapter::read(const Path& folder, bool may_hold_head) {
  const Path path = folder / kConfigFile;
  const Json config = read_json_object(path);
  refuse_variants(config, path);
  const ConfigFields fields(config, path.string());

  const Path file = folder / kTensorsFile;
  const TensorIndex tensors = read_safetensors(file);
  std::map<std::string, Tensor> factors;
  for (const auto& [name, tensor] : tensors) {
    if (name == kSavedHead && may_hold_head) {
      continue;
    }
    const bool has_place = !module_of(name).empty() && name.find("mtp.") == std::string::npos;
    require((is_factor(name) && has_place) || is_score(name), file.string(), " holds ", name,
            ", but only the language model's linear layers and experts take an adapter");
    factors[name] = tensor.read();
  }
  factors = experts_from_peft(factors, config, fields.size("r"), file);
  const auto names = std::views::keys(factors);
  Adapter adapter = among(
      {names.begin(), names.end()}, [&](const std::string& name) { return factors.at(name); },
      fields.number("lora_alpha"), file);
  if (tensors.contains(kSavedHead)) {
    adapter.head_ = tensors.at(kSavedHead).read();
  }
  if (fields.size("r") != adapter.rank()) {
    fields.reject("r", c10::str("the rank of its tensors, ", adapter.rank()));
  }
  if (fields.flag("use_rslora", false)) {
    adapter.alpha_ *= std::sqrt(adapter.rank());
  }
  return adapter;
}

Adapter Adapter::of(Model& model) {
  Adapter adapter;
  adapter.alpha_ = model.lora().alpha;
  for (const SectionRef& ref : sections_of(model.parameters())) {
    if (ref.parameter->spec().of_adapter || ref.parameter->spec().scores) {
      adapter.add(ref.section().name, ref.read());
    }
  }
  return adapter;
}

LoraOptions Adapter::options() const {
  LoraOptions options = {.rank = rank(), .alpha = alpha_};
  for (const auto& [module, factors] : modules_) {
    options.targets.push_back(module);
  }
  return options;
}

void Adapter::load_into(Model& model) const {
  require(!score_.defined() || model.config().has_score_head,
          "the adapter is a reward model's, as it holds ", kScoreName);
  for (const SectionRef& ref : sections_of(model.parameters())) {
    const Section& section = ref.section();
    const ParameterSpec& spec = ref.parameter->spec();
    if (spec.of_adapter || (spec.scores && score_.defined())) {
      ref.load(factor(section.name, section.shape));
    }
  }
  if (head_.defined() && model.mesh().pp.is_last()) {
    check_head({&model.head().weight(), 0});
  }
}

void Adapter::check_head(const SectionRef& head) const {
  const auto is_same = [&](const OwnedShard& shard) {
    // Either side may have been rounded to 16 bits.
    return at::allclose(shard.in_whole.of(head_).to(at::kFloat),
                        shard.in_owned.of(head.parameter->owned().value).to(at::kCPU, at::kFloat),
                        /*rtol=*/1.0 / 128, /*atol=*/1e-7);
  };
  require(head_.sizes() == head.section().shape && std::ranges::all_of(head.shards(), is_same),
          "the adapter holds ", kSavedHead, ", which is not this model's head");
}

const Tensor& Adapter::factor(const std::string& name, at::IntArrayRef shape) const {
  const Tensor* values = &score_;
  if (!is_score(name)) {
    const Factors& factors = modules_.at(module_of(name));
    values = name.ends_with(kLoraDown) ? &factors.down : &factors.up;
  }
  require(values->sizes() == shape, "the adapter was made for another model: ", name,
          " has the shape ", values->sizes(), ", but needs ", shape);
  return *values;
}

WeightSource Adapter::merged_with(WeightSource base) const {
  const double scale = alpha_ / static_cast<double>(rank());
  return [modules = modules_, score = score_, scale, base = std::move(base)](const Section& section,
                                                                             const Box& box) {
    if (score.defined() && section.name == kScoreName) {
      return box.of(score);
    }
    const bool of_experts = is_of_experts(section.name);
    const auto found = modules.find(module_of(c10::str(
        of_experts ? section.name : section.name.substr(0, section.name.rfind('.')), kLoraDown)));
    if (found == modules.end() || !(of_experts || section.name.ends_with(".weight"))) {
      return base(section, box);
    }
    const auto& [down, up] = found->second;
    const int64_t rank = up.size(1);
    const int64_t each = up.size(0) / (down.size(0) / rank);  // the rows of one matrix
    Tensor merged =
        base(section, box).to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    for (int64_t matrix = box.rows.begin / each; matrix * each < box.rows.end(); ++matrix) {
      const Range rows = box.rows.meet({matrix * each, each});
      merged.narrow(0, rows.begin - box.rows.begin, rows.size)
          .addmm_(up.narrow(0, rows.begin, rows.size),
                  Box{{matrix * rank, rank}, box.columns}.of(down), /*beta=*/1, scale);
    }
    return merged;
  };
}

void Adapter::write(const Path& destination, const std::string& prefix,
                    const std::string& base_model,
                    const std::function<void(const Path& folder)>& add_files) const {
  std::vector<PendingTensor> tensors;
  Json config = {
      {"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"base_model_name_or_path", base_model},
      {"r", rank()},         {"lora_alpha", alpha_},     {"target_modules", Json::array()}};
  const std::vector<std::string> all = options().targets;
  for (const auto& [module, factors] : modules_) {
    const bool of_experts = is_of_experts(module);
    config[of_experts ? "target_parameters" : "target_modules"].push_back(module);
    const std::string stem = c10::str(kPeftPrefix, module == kHeadModule ? "" : prefix,
                                      of_experts ? peft_wrapper_of(module, all) : module);
    const Tensor up =
        of_experts ? experts_up_to_peft(factors.up, factors.down.size(0) / rank()) : factors.up;
    for (const auto& [suffix, values] :
         {std::pair(kLoraDown, factors.down), std::pair(kLoraUp, up)}) {
      tensors.push_back({make_header(c10::str(stem, suffix), values.sizes().vec(), at::kFloat),
                         [contents = values] { return contents; }});
    }
  }
  if (score_.defined()) {
    tensors.push_back(
        {make_header(c10::str(kPeftPrefix, kScoreName), score_.sizes().vec(), at::kFloat),
         [this] { return score_; }});
    config.update({{"task_type", "SEQ_CLS"}, {"modules_to_save", Json::array({"score"})}});
  }
  StagedFolder staged(destination);
  write_safetensors(staged.path() / kTensorsFile, std::move(tensors));
  write_json(staged.path() / kConfigFile, config);
  if (add_files) {
    add_files(staged.path());
  }
  staged.commit();
}

}  // namespace inphase
