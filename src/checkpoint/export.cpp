#include "checkpoint/export.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "checkpoint/export_plan.h"
#include "checkpoint/export_precision.h"
#include "checkpoint/int4_export.h"
#include "core/error.h"

namespace inphase {
namespace {

namespace fs = std::filesystem;

/// Excludes weights in any format, and their index, which would be stale.
bool is_companion(const std::string& name) {
  const auto matches = [&](const char* pattern) {
    return ::fnmatch(pattern, name.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
  };
  return std::ranges::any_of(kCompanionPatterns, matches) && !name.ends_with(".index.json");
}

void copy_companions(const Path& from, const Path& to) {
  for (const Path& folder : {Path(), Path("additional_chat_templates")}) {
    if (!fs::is_directory(from / folder)) {
      continue;
    }
    for (const auto& entry : fs::directory_iterator(from / folder)) {
      const Path name = folder / entry.path().filename();
      if (is_companion(name.string()) && entry.is_regular_file()) {
        fs::create_directories(to / folder);
        fs::copy_file(entry.path(), to / name);
        fs::permissions(to / name, fs::perms::owner_write, fs::perm_options::add);
      }
    }
  }
}

/// The modules with an unquantised matrix, as transformers names them.
std::vector<std::string> plain_modules(const ModelFolder& source, const Shards& shards) {
  const auto respell = find_family(source.config().model_type, "").respell;
  std::set<std::string> modules = {"lm_head"};
  for (const auto& [file, tensors] : shards) {
    for (const auto& [header, contents, later_rows] : tensors) {
      const std::string name = respell != nullptr ? respell(header.name) : header.name;
      if (header.shape.size() == 2 && name.ends_with(".weight")) {
        modules.insert(name.substr(0, name.rfind('.')));
      }
    }
  }
  return {modules.begin(), modules.end()};
}

/// Updates the config's dtype and quantisation to match the exported weights.
void update_config(const Path& path, const ModelFolder& source, const Shards& shards,
                   const ExportOptions& options, const std::string& dtype) {
  const Json before = read_json_object(path);
  Json config = before;
  const auto update = [&](Json& fields) {
    fields.erase("quantization_config");
    fields.erase("expert_dtype");
    if (source.was_untied()) {
      fields["tie_word_embeddings"] = false;
    }
    if (!dtype.empty()) {
      fields["dtype"] = dtype;
      if (fields.contains("torch_dtype")) {
        fields["torch_dtype"] = dtype;
      }
    }
  };
  update(config);
  if (config.value("text_config", Json()).is_object()) {
    update(config["text_config"]);
  }
  if (options.int4) {
    config["quantization_config"] = int4_config(plain_modules(source, shards), *options.int4);
  }
  if (config != before) {
    write_json(path, config);
  }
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

ModelFolder merge_target(const ModelFolder& source, const LoraOptions& lora) {
  return lora.adapts(kHeadModule) ? source.with_untied_head() : source;
}

WeightSource with_named_head(WeightSource weights, const ModelFolder& source) {
  if (!source.config().tied_head) {
    return weights;
  }
  return [weights = std::move(weights), embedding = source.prefix() + kEmbeddingName](
             Section section, const Box& box) {
    section.name = section.name == kHeadName ? embedding : section.name;
    return weights(section, box);
  };
}

WeightSource weights_of(Model& model, const ModelFolder& source) {
  std::map<std::string, SectionRef> refs;
  for (const SectionRef& ref : sections_of(model.parameters())) {
    refs.emplace(ref.section().name, ref);
  }
  const WeightSource stored = source.weights().empty() ? nullptr : source.stored_weights();
  WeightSource live = [refs, stored](const Section& section, const Box& box) {
    const SectionRef& ref = refs.at(section.name);
    return stored && ref.parameter->is_packed() ? stored(section, box).to(at::kFloat)
                                                : ref.read(box);
  };
  if (model.lora().rank == 0) {
    return live;
  }
  // A frozen weight may have been rounded on loading, so the file's is the better one.
  return Adapter::of(model).merged_with(with_named_head(stored ? stored : live, source));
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
  const std::set<std::string> in_float32 = sections_needing_float32(source, weights, options);
  const Shards shards = plan_shards(source, weights, options, in_float32);

  StagedFolder staged(destination);
  copy_companions(source.path(), staged.path());
  for (const auto& [name, text] : options.files) {
    fs::remove_all(staged.path() / name);
    if (text) {
      File::create(staged.path() / name).append(text->data(), std::ssize(*text));
    }
  }
  // transformers casts every tensor to the config's dtype, so that must be float32 as well.
  update_config(staged.path() / "config.json", source, shards, options,
                in_float32.empty() ? options.dtype : "float32");
  for (const auto& [file, tensors] : shards) {
    write_safetensors(staged.path() / file, tensors);
  }
  if (shards.size() > 1 || !shards.contains(kWeightsFile)) {
    write_index(staged.path() / kIndexFile, shards);
  }
  staged.commit();
}

}  // namespace inphase
