// A folder with a model, and perhaps an adapter or a checkpoint. What is accepted must also sample,
// train and export. An input is a JSON object of the folder's files, as seeds.py writes it.

#include "checkpoint/run_state.h"
#include "harness.h"
#include "json_mutator.h"
#include "rl/buffer.h"
#include "rl/losses.h"
#include "sample/sampler.h"
#include "train/passes.h"

namespace inphase {
namespace {

constexpr int64_t kMostBytes = 1 << 22;
constexpr int64_t kMostParameters = 200'000;

int64_t bytes_of(const Json& entry) {
  static const std::map<Json, int64_t> widths = {{"F64", 8}, {"I64", 8}, {"F32", 4},
                                                 {"I32", 4}, {"F16", 2}, {"BF16", 2}};
  const auto found = widths.find(entry.value("dtype", Json()));
  double bytes = found == widths.end() ? 1 : static_cast<double>(found->second);
  for (const Json& size : entry.value("shape", Json())) {
    bytes *= size.is_number_unsigned() ? size.get<double>() : 1;
  }
  return bytes < kMostBytes ? static_cast<int64_t>(bytes) : 0;
}

/// The input has just each tensor's dtype and shape. All values are zero.
std::string as_safetensors(Json header) {
  int64_t end = 0;
  for (Json& entry : header) {
    if (entry.is_object()) {
      const int64_t begin = std::exchange(end, end + bytes_of(entry));
      entry["data_offsets"] = {begin, end};
    }
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text +
         std::string(end, '\0');
}

void write_files(const Json& files, const Scratch& folder) {
  for (const auto& [name, content] : files.items()) {
    if (name.ends_with(".safetensors") && Path(name).filename() == name) {
      folder.write(name, as_safetensors(content));
    } else if (name.ends_with(".json") && Path(name).filename() == name) {
      folder.write(name, content.dump());
    } else if (name == "buffer.bin") {
      folder.write(name, std::string(4096, '\0'));
    }
  }
}

void sample_and_train(Model& model) {
  const Tokens tokens(9, 0);
  Sampler(model).generate({{.tokens = tokens}}, {.max_new_tokens = 2, .cache_bytes = kMostBytes});
  const std::vector<Example> examples = {{.tokens = tokens}};
  MetricSums sums;
  const SupervisedLoss loss(at::ones({8}), sums);
  GradientReduction reduction(model);
  accumulate_gradients(model, pack(model, examples, /*max_rows=*/64), {}, loss, Recompute::kNone,
                       reduction);
}

void use(const Path& folder) {
  const auto has = [&](const char* name) { return std::filesystem::exists(folder / name); };
  accepts([&] { Buffer::read(folder, Mesh()); });
  const bool has_weights = has(kWeightsFile) || has(kIndexFile);
  const ModelFolder source(folder, has_weights ? std::nullopt : std::optional<uint64_t>(0));
  if (source.declare()->parameters().element_count() > kMostParameters) {
    return;
  }
  if (has("state.json")) {
    Checkpoint(folder).export_to(folder / "export", source, {});
    return;
  }
  const auto model = source.load({.adapter = has("adapter_config.json") ? folder : Path()});
  sample_and_train(*model);
  export_model(source, weights_of(*model, source), folder / "export");
}

Json parse(const uint8_t* data, size_t size) {
  Json files = Json::object();
  accepts([&] { files = parse_json_object({reinterpret_cast<const char*>(data), size}, "it"); });
  return files;
}

}  // namespace
}  // namespace inphase

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  inphase::Json files = inphase::parse(data, size);
  inphase::JsonMutator(seed).mutate(files);
  const std::string text = files.dump();
  return text.size() > most ? size : std::ranges::copy(text, data).out - data;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const inphase::Scratch folder;
  inphase::write_files(inphase::parse(data, size), folder);
  inphase::accepts([&] { inphase::use(folder.path()); });
  return 0;
}
