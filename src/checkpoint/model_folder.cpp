#include "checkpoint/model_folder.h"

#include <set>

#include "core/error.h"
#include "models/initialize.h"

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

/// The config does not tell: a text-only copy of a multimodal model may keep the longer prefix.
std::string find_prefix(const TensorIndex& tensors, const ModelConfig& config) {
  for (const char* prefix : {"model.language_model.", "model.", "language_model.model.", ""}) {
    if (tensors.contains(c10::str(prefix, "layers.0.input_layernorm.weight"))) {
      return prefix;
    }
  }
  return config.nested ? "model.language_model." : "model.";
}

}  // namespace

ModelFolder::ModelFolder(Path path, std::optional<uint64_t> random_seed)
    : path_(std::move(path)), random_seed_(random_seed), config_(ModelConfig::read(path_)) {
  if (!random_seed_) {
    tensors_ = read_tensors(path_);
  }
  prefix_ = find_prefix(tensors_, config_);
  check_tensors();
}

std::string ModelFolder::model_name(const std::string& stored_name) const {
  return config_.tied_head && stored_name == kHeadName ? prefix_ + kEmbeddingName : stored_name;
}

const StoredTensor& ModelFolder::stored(const Section& section) const {
  const bool only_as_head = !tensors_.contains(section.name) && tensors_.contains(kHeadName) &&
                            model_name(kHeadName) == section.name;
  return find_tensor(tensors_, only_as_head ? kHeadName : section.name, section.shape, path_);
}

void ModelFolder::check_tensors() const {
  const auto model = declare();
  if (random_seed_) {
    return;
  }
  std::set<std::string> used;
  for (const SectionRef& ref : sections_of(model->parameters())) {
    used.insert(stored(ref.section()).name);
  }
  // Other tensors pass through, but an unused one inside a layer means the config is another
  // model's.
  for (const auto& [name, tensor] : tensors_) {
    const bool in_layer = name.starts_with(prefix_ + "layers.") && !name.ends_with(".inv_freq");
    require(!in_layer || used.contains(name), tensor.file.string(), " holds ", name,
            ", for which the model in config.json has no place");
  }
}

void ModelFolder::check_tied_copies() const {
  const std::string embedding = prefix_ + kEmbeddingName;
  if (config_.tied_head && tensors_.contains(kHeadName) && tensors_.contains(embedding)) {
    const Tensor table = tensors_.at(embedding).read();
    require(table.equal(tensors_.at(kHeadName).read().to(table.scalar_type())), path_.string(),
            ": config.json ties the head to the embedding, but ", kHeadName, " differs from ",
            embedding, "; set tie_word_embeddings to false to use both");
  }
}

WeightSource ModelFolder::stored_weights() const {
  return [this](const Section& section) { return stored(section).read(); };
}

std::unique_ptr<Model> ModelFolder::declare(const LoadOptions& options) const {
  if (options.mesh.pp.size() > 1) {
    declare({.lora = options.lora});  // one stage cannot tell whether each LoRA target exists
  }
  return std::make_unique<Model>(config_, prefix_, at::device(options.device).dtype(options.dtype),
                                 options.numerics, options.lora, options.mesh);
}

std::unique_ptr<Model> ModelFolder::load(LoadOptions options) const {
  std::optional<Adapter> adapter;
  if (!options.adapter.empty()) {
    adapter = Adapter::read(options.adapter);
    options.lora = adapter->options();
  }
  auto model = declare(options);
  options.mesh.together([&] {
    if (options.mesh.world.is_first()) {
      check_tied_copies();
    }
    for (Parameter& parameter : model->parameters()) {
      parameter.allocate(options.trainable);
    }
    if (adapter) {
      adapter->load_into(*model);
    } else {
      initialize_randomly(*model, options.lora_seed, Part::kAdapter);
    }
    load_base(*model);
  });
  model->parameters().publish();
  return model;
}

void ModelFolder::load_base(Model& model) const {
  if (random_seed_) {
    initialize_randomly(model, *random_seed_, Part::kBase);
    return;
  }
  for (const SectionRef& ref : sections_of(model.parameters())) {
    if (!ref.parameter->spec().of_adapter) {
      ref.load([&](const Box& box) { return stored(ref.section()).read(box); });
    }
  }
}

}  // namespace inphase
