#include "checkpoint/export.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace inphase {
namespace {

namespace fs = std::filesystem;

using Shards = std::map<std::string, std::vector<PendingTensor>>;

at::ScalarType parse_stored_dtype(const std::string& name) {
  if (name == "float16") {
    return at::kHalf;
  }
  require(name == "float32" || name == "bfloat16", "cannot export as '", name,
          "'; use float32, bfloat16 or float16");
  return name == "float32" ? at::kFloat : at::kBFloat16;
}

/// Configs, tokenizers, templates and licences; not weights in any format, which would be stale.
bool is_companion(const fs::directory_entry& entry) {
  constexpr std::array kExtensions = {".json", ".jinja", ".txt", ".model", ".tiktoken"};
  const std::string name = entry.path().filename().string();
  const bool wanted = std::ranges::count(kExtensions, entry.path().extension()) > 0 ||
                      name.starts_with("LICENSE") || name.starts_with("NOTICE");
  return wanted && entry.is_regular_file() && !name.ends_with(".index.json");
}

void copy_companions(const Path& from, const Path& to) {
  for (const auto& entry : fs::directory_iterator(from)) {
    if (is_companion(entry)) {
      const Path copy = to / entry.path().filename();
      fs::copy_file(entry.path(), copy);
      fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add);
    }
  }
}

void declare_dtype(const Path& config_path, const std::string& dtype) {
  Json config = read_json_object(config_path);
  const auto declare = [&](Json& fields) {
    fields["dtype"] = dtype;
    if (fields.contains("torch_dtype")) {
      fields["torch_dtype"] = dtype;
    }
  };
  declare(config);
  if (config.value("text_config", Json()).is_object()) {
    declare(config["text_config"]);
  }
  write_json(config_path, config);
}

Shards plan_shards(const ModelFolder& source, const WeightSource& weights,
                   const std::string& dtype) {
  std::map<std::string, Section> sections;
  const auto model = source.declare();
  for (const SectionRef& ref : sections_of(model->parameters())) {
    sections[ref.section().name] = ref.section();
  }
  const auto trained = [&](const std::string& name, const Section& section, at::ScalarType type) {
    return PendingTensor{float_header(name, section.shape, type),
                         [&weights, section, type] { return weights(section).to(type); }};
  };

  Shards shards;
  if (source.tensors().empty()) {
    const auto type = parse_stored_dtype(dtype.empty() ? source.config().published_dtype : dtype);
    for (const auto& [name, section] : sections) {
      shards[kWeightsFile].push_back(trained(name, section, type));
    }
  }
  for (const auto& [name, stored] : source.tensors()) {
    auto& shard = shards[stored.file.filename().string()];
    const auto section = sections.find(source.model_name(name));
    if (section == sections.end()) {
      shard.push_back({stored, [tensor = &stored] { return tensor->read_bytes(); }});
    } else {
      const auto type = dtype.empty() ? stored.float_dtype() : parse_stored_dtype(dtype);
      shard.push_back(trained(name, section->second, type));
    }
  }
  return shards;
}

void write_index(const Path& path, const Shards& shards) {
  Json weight_map = Json::object();
  int64_t bytes = 0;
  for (const auto& [file, tensors] : shards) {
    for (const PendingTensor& tensor : tensors) {
      weight_map[tensor.header.name] = file;
      bytes += tensor.header.bytes;
    }
  }
  write_json(path, {{"metadata", {{"total_size", bytes}}}, {"weight_map", weight_map}});
}

}  // namespace

WeightSource weights_of(Model& model, const ModelFolder& source) {
  std::map<std::string, SectionRef> refs;
  for (const SectionRef& ref : sections_of(model.parameters())) {
    refs.emplace(ref.section().name, ref);
  }
  WeightSource live = [refs](const Section& section) { return refs.at(section.name).read(); };
  if (model.lora().rank == 0) {
    return live;
  }
  // A frozen weight may have been rounded on loading, so the file's is the better one.
  return Adapter::of(model).merged_with(source.tensors().empty() ? live : source.stored_weights());
}

void require_vacant(const Path& destination) {
  require(!fs::exists(destination) || (fs::is_directory(destination) && fs::is_empty(destination)),
          destination.string(), " already exists; export to a new or empty folder");
}

void export_model(const ModelFolder& source, const WeightSource& weights, const Path& destination,
                  const ExportOptions& options) {
  if (!options.replace) {
    require_vacant(destination);
  }
  const Shards shards = plan_shards(source, weights, options.dtype);

  StagedFolder staged(destination);
  copy_companions(source.path(), staged.path());
  if (!options.dtype.empty()) {
    declare_dtype(staged.path() / "config.json", options.dtype);
  }
  for (const auto& [file, tensors] : shards) {
    write_safetensors(staged.path() / file, tensors);
  }
  if (shards.size() > 1 || !shards.contains(kWeightsFile)) {
    write_index(staged.path() / kIndexFile, shards);
  }
  staged.commit();
}

}  // namespace inphase
