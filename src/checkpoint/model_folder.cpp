#include "checkpoint/model_folder.h"

#include <ranges>
#include <set>

#include "checkpoint/expert_names.h"
#include "checkpoint/ngram_tables.h"
#include "checkpoint/packed_weights.h"
#include "core/error.h"
#include "models/initialize.h"
#include "models/vision.h"
#include "ops/dispatch.h"

namespace inphase {
namespace {

namespace fs = std::filesystem;

TensorIndex read_shards(const Path& folder) {
  const Path index_path = folder / kIndexFile;
  const Json weight_map = read_json_object(index_path).value("weight_map", Json());
  require(weight_map.is_object(), index_path.string(), " lacks the object 'weight_map'");
  std::map<std::string, TensorIndex> shards;
  TensorIndex tensors;
  for (const auto& [name, value] : weight_map.items()) {
    const std::string file = value.is_string() ? value.get<std::string>() : "";
    require(Path(file).filename() == file && file.ends_with(".safetensors"), index_path.string(),
            " places ", name, " in ", value.dump(),
            ", which is not the name of a safetensors file in the same folder");
    if (!shards.contains(file)) {
      require(fs::exists(folder / file), "the shard ", (folder / file).string(), " is missing");
      shards[file] = read_safetensors(folder / file);
    }
    require(shards[file].contains(name), index_path.string(), " places ", name, " in ", file,
            ", which does not hold it");
    tensors[name] = shards[file][name];
  }
  return tensors;
}

TensorIndex read_tensors(const Path& folder) {
  if (fs::exists(folder / kWeightsFile)) {
    return read_safetensors(folder / kWeightsFile);
  }
  require(fs::exists(folder / kIndexFile), folder.string(), " has neither ", kWeightsFile, " nor ",
          kIndexFile, "; only safetensors weights are read");
  return read_shards(folder);
}

/// Infers the prefix from tensor names, since a text-only copy of a multimodal model may keep the
/// longer one whatever its config says.
std::string find_prefix(const std::map<std::string, std::string>& names,
                        const ModelConfig& config) {
  for (const char* prefix : {"model.language_model.", "model.", "language_model.model.", ""}) {
    const std::string layer = c10::str(prefix, "layers.0.");
    if (const auto next = names.lower_bound(layer);
        next != names.end() && next->first.starts_with(layer)) {
      return prefix;
    }
  }
  return config.nested ? "model.language_model." : "model.";
}

bool is_transposed(const Section& section, const StoredWeight& weight) {
  return section.stored_transposed && !weight.is_quantised();
}

/// `parts` is the number of tensors that hold the section between them.
void check_shape(const Section& section, const StoredWeight& weight, int64_t parts) {
  std::vector<int64_t> shape = section.shape;
  shape.front() /= parts;
  if (section.stored_transposed ||
      (section.stacked > 0 && parts == 1 && weight.shape.size() == 3)) {
    shape = section.stacked_shape(is_transposed(section, weight));
  }
  require(weight.shape == shape, weight.values.file.string(), ": ", weight.name, " has the shape ",
          at::IntArrayRef(weight.shape), ", but the model's config.json calls for ",
          at::IntArrayRef(shape));
}

/// Reads the whole matrices that hold some rows of the section.
Tensor read_transposed(const Section& section, const StoredWeight& weight, Range rows) {
  const int64_t each = section.shape[0] / section.stacked;
  const int64_t first = rows.begin / each;
  return weight.read({first, ceil_div(rows.end(), each) - first}, section.stacked)
      .view({-1, section.shape[1], each})
      .transpose(1, 2)
      .contiguous()
      .flatten(0, 1)
      .narrow(0, rows.begin - first * each, rows.size);
}

void check_ids(const Tensor& ids, const Section& section, int64_t limit) {
  require(((ids >= 0) & (ids < limit)).all().item<bool>(), section.name,
          " holds a number that is not one of the model's ", limit, " experts");
}

}  // namespace

ModelFolder::ModelFolder(Path path, std::optional<uint64_t> random_seed)
    : path_(std::move(path)), random_seed_(random_seed), config_(ModelConfig::read(path_)) {
  check_quantisation(config_.quantisation);
  if (!random_seed_) {
    weights_ = index_weights(read_tensors(path_), config_.quantisation);
  }
  index_names();
  prefix_ = find_prefix(stored_names_, config_);
  check_tensors();
}

ModelFolder ModelFolder::with_score_head() const {
  ModelFolder folder = *this;
  folder.has_new_head_ = has_new_head_ || !config_.has_score_head;
  folder.config_.has_score_head = true;
  return folder;
}

ModelFolder ModelFolder::with_untied_head() const {
  ModelFolder folder = *this;
  folder.was_untied_ |= std::exchange(folder.config_.tied_head, false);
  return folder;
}

void ModelFolder::index_names() {
  const auto respell = find_family(config_.model_type, config_.text.source()).respell;
  for (const auto& [name, weight] : weights_) {
    const auto [entry, is_new] =
        stored_names_.emplace(respell != nullptr ? respell(name) : name, name);
    require(is_new, path_.string(), " holds one tensor twice, as ", entry->second, " and as ",
            name);
  }
}

const StoredWeight* ModelFolder::find(const std::string& model_name) const {
  const auto found = stored_names_.find(model_name);
  return found == stored_names_.end() ? nullptr : &weights_.at(found->second);
}

const StoredWeight* ModelFolder::tied_copy() const {
  return config_.tied_head && find(prefix_ + kEmbeddingName) != nullptr ? find(kHeadName) : nullptr;
}

std::vector<StoredPart> ModelFolder::parts_of(const Section& section) const {
  std::vector<std::string> names = {section.name};
  if (find(section.name) == nullptr) {
    const std::vector<std::string> modules = expert_modules(section);
    if ((config_.tied_head || was_untied_) && section.name == prefix_ + kEmbeddingName &&
        find(kHeadName) != nullptr) {
      names = {kHeadName};
    } else if (was_untied_ && section.name == kHeadName) {
      names = {prefix_ + kEmbeddingName};
    } else if (!modules.empty() && !section.stored_transposed &&
               find(modules.front() + ".weight") != nullptr) {
      names.clear();
      for (const std::string& module : modules) {
        names.push_back(module + ".weight");
      }
    }
  }
  const int64_t rows = section.shape.front() / std::ssize(names);
  std::vector<StoredPart> parts;
  for (const std::string& name : names) {
    const StoredWeight* weight = find(name);
    if (weight == nullptr) {
      refuse(path_.string(), " lacks the tensor ", name,
             ", which the model's config.json calls for");
    }
    check_shape(section, *weight, std::ssize(names));
    parts.push_back({weight, {std::ssize(parts) * rows, rows}});
  }
  return parts;
}

int64_t ModelFolder::matrices_in(const Section& section) const {
  if (section.name.ends_with(kLoraDown) || section.name.ends_with(kLoraUp)) {
    return std::max<int64_t>(section.stacked, 1);
  }
  if (expert_modules(section).empty()) {
    return 1;
  }
  return random_seed_ ? section.stacked : std::max(section.stacked, std::ssize(parts_of(section)));
}

at::ScalarType ModelFolder::precision_of(const Parameter& parameter) const {
  const ParameterSpec& spec = parameter.spec();
  if (spec.is_matrix() || spec.fixed || spec.of_adapter || random_seed_ ||
      lacks(spec.sections.front()) || parameter.model_dtype() == at::kFloat) {
    return parameter.options().dtype().toScalarType();
  }
  const at::ScalarType stored =
      parts_of(spec.sections.front()).front().weight->values.scalar_type();
  return stored == at::kBFloat16 || stored == at::kHalf ? stored : at::kFloat;
}

Tensor ModelFolder::read(const Section& section, const Box& box) const {
  Tensors pieces;
  for (const auto& [weight, rows] : parts_of(section)) {
    if (const Range wanted = rows.meet(box.rows); wanted.size > 0) {
      const Box whole_rows = {wanted, Box::all_of(section.shape).columns};
      const Tensor values = is_transposed(section, *weight)
                                ? read_transposed(section, *weight, wanted)
                                : weight->read({wanted.begin - rows.begin, wanted.size}, rows.size)
                                      .view(whole_rows.shape_in(section.shape));
      require_finite(values, weight->values.file.string(), weight->name);
      pieces.push_back(box.meet(whole_rows).within(whole_rows).of(values));
    }
  }
  return pieces.size() == 1 ? pieces.front() : at::cat(pieces);
}

void ModelFolder::check_tensors() const {
  const auto model = declare();
  if (random_seed_) {
    return;
  }
  std::set<const StoredWeight*> used;
  for (const SectionRef& ref : sections_of(model->parameters())) {
    for (const StoredPart& part : parts_of(ref.section())) {
      part.weight->check_dtype(ref.parameter->spec().id_limit > 0);
      used.insert(part.weight);
    }
  }
  for (const auto& table : model->ngram_tables()) {
    std::ranges::copy(stored_table(*this, *table), std::inserter(used, used.end()));
  }
  // An unused tensor inside a layer means that the config belongs to another model; others pass
  // through. DeepSeek's MTP layers are exempt, and are numbered after the regular ones.
  const int64_t extra_layers = config_.text.count("num_nextn_predict_layers", 0);
  const std::string layers = prefix_ + "layers.";
  for (const auto& [name, stored_name] : stored_names_) {
    if (!name.starts_with(layers) || name.ends_with(".inv_freq")) {
      continue;
    }
    const int64_t layer = std::strtoll(name.c_str() + layers.size(), nullptr, 10);
    const StoredWeight& weight = weights_.at(stored_name);
    require(used.contains(&weight) ||
                (layer >= config_.layers && layer - config_.layers < extra_layers),
            weight.values.file.string(), " holds ", stored_name,
            ", for which the model in config.json has no place");
  }
}

bool ModelFolder::has_vision_tower() const {
  return describes_vision_tower(config_) && (random_seed_ || find(kVisionTensor) != nullptr);
}

void ModelFolder::check_vision_tensors() const {
  const auto model = declare();
  const Unit tower = model->add_frozen_vision_tower();
  require(has_vision_tower(), path_.string(), " holds no vision tower: it lacks the tensor ",
          kVisionTensor);
  if (random_seed_) {
    return;
  }
  for (const Parameter* parameter : tower) {
    parts_of(parameter->spec().sections.front()).front().weight->check_dtype(/*holds_ids=*/false);
  }
  const auto is_stored = [](const std::string& name) { return name.starts_with(kVisionPrefix); };
  require(std::ranges::count_if(std::views::keys(stored_names_), is_stored) == std::ssize(tower),
          path_.string(), " holds tensors of a vision tower for which config.json has no place");
}

void ModelFolder::check_tied_copies() const {
  if (const StoredWeight* head = tied_copy()) {
    const std::string embedding = prefix_ + kEmbeddingName;
    const Tensor table = find(embedding)->values.read();
    require_finite(table, path_.string(), embedding);
    require(table.equal(head->values.read().to(table.scalar_type())), path_.string(),
            ": config.json ties the head to the embedding, but ", kHeadName, " differs from ",
            embedding, "; set tie_word_embeddings to false to use both");
  }
}

WeightSource ModelFolder::stored_weights() const {
  return [this](const Section& section, const Box& box) { return read(section, box); };
}

std::unique_ptr<Model> ModelFolder::declare(const LoadOptions& options) const {
  const bool is_whole = options.mesh.world.size() == 1;
  if (options.mesh.pp.size() > 1 || (!is_whole && options.freezing.is_on())) {
    // One rank cannot tell whether each LoRA target exists, or each tensor that is to be frozen.
    declare({.lora = options.lora,
             .tuning = options.tuning,
             .freezing = options.freezing,
             .output = options.output});
  }
  auto model = std::make_unique<Model>(
      config_, prefix_, at::device(options.device).dtype(options.dtype), options.numerics,
      options.lora, options.mesh, options.tuning, options.output);
  options.freezing.apply(model->parameters());
  if (is_whole && options.output == Output::kTokens) {
    options.freezing.check(model->parameters());
  }
  return model;
}

std::unique_ptr<Model> ModelFolder::load(LoadOptions options) const {
  std::optional<Adapter> adapter;
  if (!options.adapter.empty()) {
    adapter = Adapter::read(options.adapter);
    options.lora = adapter->options();
  }
  auto model = declare(options);
  require(model->mtp_head() == nullptr || random_seed_ || find(kMtpTensor) != nullptr,
          path_.string(), " holds no MTP head: it lacks the tensor ", kMtpTensor);
  choose_packings(*this, options, *model);
  if (model->has_vision()) {
    check_vision_tensors();
  }
  options.mesh.together([&] {
    if (options.mesh.world.is_first()) {
      check_tied_copies();
    }
    for (Parameter& parameter : model->parameters()) {
      parameter.allocate(options.trainable);
      if (const at::ScalarType precision = precision_of(parameter);
          options.trainable && !parameter.is_frozen() && parameter.options().dtype() != precision) {
        parameter.round_value_to(precision);
      }
    }
    load_base(*model, options);
    if (adapter) {
      adapter->load_into(*model);
    } else {
      initialize_adapter(*model, options.lora_seed);
    }
  });
  model->parameters().publish();
  return model;
}

void ModelFolder::open_tables(const Model& model) const {
  for (const auto& table : model.ngram_tables()) {
    random_seed_ ? table->open_random() : open_table(*this, *table);
  }
}

void ModelFolder::load_vision_tower(Model& model) const {
  check_vision_tensors();
  // Reading everything first leaves the model as it was if any tensor is refused.
  const auto apart =
      declare({.device = model.device(), .dtype = model.options().dtype().toScalarType()});
  const Unit loaded = model.mesh().pp.is_first() ? apart->add_frozen_vision_tower() : Unit();
  for (Parameter* parameter : loaded) {
    const SectionRef ref = {parameter, 0};
    parameter->allocate(/*trainable=*/false);
    if (random_seed_) {
      initialize_randomly(*apart, ref, *random_seed_);
    } else {
      ref.load([&](const Box& box) { return read(ref.section(), box); });
    }
    parameter->publish();
  }
  const Unit own = model.add_frozen_vision_tower();
  for (size_t index = 0; index < own.size(); ++index) {
    own[index]->take_values(*loaded[index]);
  }
}

void ModelFolder::load_base(Model& model, const LoadOptions& options) const {
  open_tables(model);
  for (Parameter& parameter : model.parameters()) {
    const ParameterSpec& spec = parameter.spec();
    if (spec.of_adapter) {
      continue;
    }
    if (parameter.is_packed() && spec.quantisation.format == ops::Quantisation::Format::kNone) {
      load_codes(*this, parameter);
      continue;
    }
    if (parameter.is_packed()) {
      parameter.open(model.device());
    } else if (spec.may_be_packed && (parameter.is_frozen() || !options.trainable) &&
               !options.tuning.widens && !random_seed_ && is_stored_quantised(*this, parameter)) {
      ops::say_once(
          c10::str("quantised weights of ", path_.string(),
                   " are widened in memory, as their shapes, scales or this layout need"));
    }
    for (size_t index = 0; index < spec.sections.size(); ++index) {
      const SectionRef ref = {&parameter, index};
      if (random_seed_) {
        initialize_randomly(model, ref, *random_seed_);
      } else if (!lacks(ref.section())) {
        ref.load([&](const Box& box) { return read(ref.section(), box); });
      }
    }
    if (spec.id_limit > 0) {
      check_ids(parameter.value(), spec.sections.front(), spec.id_limit);
    }
    if (parameter.is_packed()) {
      parameter.publish();  // at once, so that only one is ever wide
    }
  }
}

}  // namespace inphase
