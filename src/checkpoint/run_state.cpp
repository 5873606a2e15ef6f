#include "checkpoint/run_state.h"

#include <charconv>
#include <iomanip>

#include "core/error.h"

namespace inphase {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormatVersion = 1;
constexpr const char* kCheckpointsFolder = "checkpoints";
constexpr const char* kStateFile = "state.json";
constexpr const char* kMastersFile = "weights.safetensors";
constexpr const char* kOptimizerFile = "optimizer.safetensors";
constexpr std::string_view kStepPrefix = "step-";

/// The checkpoints of a run, by step.
std::map<int64_t, Path> list_checkpoints(const Path& out) {
  std::map<int64_t, Path> found;
  if (!fs::is_directory(out / kCheckpointsFolder)) {
    return found;
  }
  for (const auto& entry : fs::directory_iterator(out / kCheckpointsFolder)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with(kStepPrefix)) {
      int64_t step = 0;
      const char* end = name.data() + name.size();
      const auto parsed = std::from_chars(name.data() + kStepPrefix.size(), end, step);
      if (parsed.ec == std::errc() && parsed.ptr == end) {
        found[step] = entry.path();
      }
    }
  }
  return found;
}

RunState read_state(const Path& path) {
  const Json fields = read_json_object(path);
  const auto count = [&](const char* key) {
    const Json value = fields.value(key, Json());
    require(value.is_number_unsigned() && value.get<int64_t>() >= 0, path.string(),
            " is corrupt: '", key, "' is not a count");
    return value.get<int64_t>();
  };
  const int64_t version = count("format_version");
  require(version <= kFormatVersion, path.string(), " has format version ", version,
          ", but this inphase reads up to ", kFormatVersion, "; upgrade inphase");
  const Json notes = fields.value("notes", Json());
  require(notes.is_string(), path.string(), " is corrupt: 'notes' is not a string");
  const Json alpha = fields.value("lora_alpha", Json(0));
  require(alpha.is_number(), path.string(), " is corrupt: 'lora_alpha' is not a number");
  return {
      .step = count("step"),
      .updates = count("updates"),
      .epoch = count("epoch"),
      .rows_done = count("rows_done"),
      .random_weights = fields.value("random_weights", Json()) == true,
      .lora_alpha = alpha.get<double>(),
      .notes = notes.get<std::string>(),
  };
}

void write_state(const Path& path, const RunState& state) {
  write_json(path, {{"format_version", kFormatVersion},
                    {"step", state.step},
                    {"updates", state.updates},
                    {"epoch", state.epoch},
                    {"rows_done", state.rows_done},
                    {"random_weights", state.random_weights},
                    {"lora_alpha", state.lora_alpha},
                    {"notes", state.notes}});
}

/// Frozen weights are left in the model's own folder, unless it has none.
std::vector<SectionRef> saved_sections(Model& model, const RunState& state) {
  std::vector<SectionRef> sections = sections_of(model.parameters());
  std::erase_if(sections, [&](const SectionRef& ref) {
    return ref.parameter->is_frozen() && !state.random_weights;
  });
  return sections;
}

}  // namespace

Checkpoint::Checkpoint(Path folder)
    : folder_(std::move(folder)), state_(read_state(folder_ / kStateFile)) {}

void Checkpoint::save(const Path& out, const RunState& state, Model& model,
                      const std::vector<NamedTensor>& optimizer, int64_t keep) {
  std::vector<PendingTensor> masters;
  for (const SectionRef& ref : saved_sections(model, state)) {
    masters.push_back({float_header(ref.section().name, ref.section().shape, at::kFloat),
                       [ref] { return ref.weights().read(); }});
  }
  std::vector<PendingTensor> moments;
  moments.reserve(optimizer.size());
  for (const NamedTensor& named : optimizer) {
    moments.push_back(
        {float_header(named.name, named.tensor.sizes().vec(), named.tensor.scalar_type()),
         [&named] { return named.tensor; }});
  }

  remove_leftovers(out / kCheckpointsFolder);
  StagedFolder staged(out / kCheckpointsFolder /
                      c10::str(kStepPrefix, std::setw(6), std::setfill('0'), state.step));
  write_safetensors(staged.path() / kMastersFile, std::move(masters));
  write_safetensors(staged.path() / kOptimizerFile, std::move(moments));
  write_state(staged.path() / kStateFile, state);
  staged.commit();

  auto all = list_checkpoints(out);
  while (keep > 0 && std::ssize(all) > keep) {
    remove_folder(all.extract(all.begin()).mapped());
  }
}

std::optional<Checkpoint> Checkpoint::latest(const Path& out) {
  const auto all = list_checkpoints(out);
  if (all.empty()) {
    return std::nullopt;
  }
  return Checkpoint(all.rbegin()->second);
}

std::optional<Adapter> Checkpoint::adapter() const {
  if (state_.lora_alpha == 0) {
    return std::nullopt;
  }
  const Path file = folder_ / kMastersFile;
  return Adapter::among(read_safetensors(file), state_.lora_alpha, file);
}

WeightSource Checkpoint::weights(const ModelFolder& source) const {
  const std::optional<Adapter> trained = adapter();
  const auto model = source.declare({.lora = trained ? trained->options() : LoraOptions()});
  require_a_place_for_all(sections_of(model->parameters()));
  if (!trained) {
    return masters();
  }
  return trained->merged_with(state_.random_weights ? masters() : source.stored_weights());
}

WeightSource Checkpoint::masters() const {
  const Path file = folder_ / kMastersFile;
  return [file, index = read_safetensors(file)](const Section& section) {
    return find_tensor(index, section.name, section.shape, file).read();
  };
}

void Checkpoint::require_a_place_for_all(const std::vector<SectionRef>& sections) const {
  TensorIndex unclaimed = read_safetensors(folder_ / kMastersFile);
  for (const SectionRef& ref : sections) {
    unclaimed.erase(ref.section().name);
  }
  if (!unclaimed.empty()) {
    refuse(folder_.string(), " holds ", unclaimed.begin()->first,
           ", which this model lacks; use the model that the run started from");
  }
}

void Checkpoint::restore(Model& model, const std::vector<NamedTensor>& optimizer) const {
  const std::vector<SectionRef> sections = saved_sections(model, state_);
  require_a_place_for_all(sections);
  const Path file = folder_ / kOptimizerFile;
  const TensorIndex moments = read_safetensors(file);
  require(moments.empty() == optimizer.empty(), folder_.string(),
          " was saved with another optimizer; resume with the same one");
  for (const auto& [name, tensor] : optimizer) {
    tensor.copy_(find_tensor(moments, name, tensor.sizes().vec(), file).read());
  }
  const WeightSource saved = masters();
  for (const SectionRef& ref : sections) {
    ref.weights().write(saved(ref.section()));
  }
}

}  // namespace inphase
