#include "checkpoint/run_state.h"

#include <set>

#include "checkpoint/int4_export.h"
#include "core/device.h"
#include "core/error.h"

namespace inphase {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormatVersion = 2;
constexpr const char* kStateFile = "state.json";
constexpr const char* kMastersStem = "weights";
constexpr const char* kMomentsStem = "optimizer";

using Checksums = std::map<std::string, std::string>;

/// Rethrows any InputError from `read` as DamagedCheckpoint.
void blame_the_files(const std::function<void()>& read) {
  try {
    read();
  } catch (const InputError& error) {
    // A parser's message may quote bytes that are not UTF-8, which the ranks could not exchange.
    const std::string text =
        Json(error.what()).dump(-1, ' ', false, Json::error_handler_t::replace);
    throw DamagedCheckpoint(Json::parse(text).get<std::string>());
  }
}

/// Hashes all fields but "checksum", as compact JSON with sorted keys.
std::string checksum_of_state(Json fields) {
  fields.erase("checksum");
  return checksum_of(fields.dump());
}

Checksums read_checksums(const Json& fields, const Path& path) {
  if (fields.value("format_version", Json()) == 1 && !fields.contains("checksum")) {
    return {};
  }
  require(fields.value("checksum", Json()) == checksum_of_state(fields), path.string(),
          " is corrupt: it does not match its checksum");
  const ConfigFields files = ConfigFields(fields, path.string()).object("files");
  Checksums checksums;
  for (const std::string& name : files.keys()) {
    require(Path(name).filename() == name, path.string(), " lists a file outside its folder");
    checksums[name] = files.text(name);
  }
  return checksums;
}

std::optional<Int4Training> read_int4(const ConfigFields& state) {
  if (!state.has("int4")) {
    return std::nullopt;
  }
  const ConfigFields fields = state.object("int4");
  Int4Training training = {.dtype = parse_dtype(fields.text("dtype"))};
  training.tuning.set_quantisation(fields.flag("only_experts", false) ? "int4-experts" : "int4",
                                   fields.size("group_size"));
  return training;
}

RunState read_state(const Json& fields, const Path& path) {
  const auto count = [&](const char* key) {
    const Json value = fields.value(key, Json());
    require(value.is_number_unsigned() && value.get<int64_t>() >= 0, path.string(),
            " is corrupt: '", key, "' is not a count");
    return value.get<int64_t>();
  };
  const Json metadata = fields.value("notes", Json());
  require(metadata.is_string(), path.string(), " is corrupt: 'notes' is not a string");
  const ConfigFields typed(fields, path.string());
  return {
      .step = count("step"),
      .updates = count("updates"),
      .epoch = count("epoch"),
      .rows_done = count("rows_done"),
      .ranks = count("ranks"),
      .random_weights = typed.flag("random_weights", false),
      .lora_alpha = fields.value("lora_alpha", Json()) == 0 ? 0 : typed.number("lora_alpha"),
      .int4 = read_int4(typed),
      .keep = fields.contains("keep") ? count("keep") : 0,
      .interim = typed.flag("interim", false),
      .metadata = metadata.get<std::string>(),
  };
}

Json fields_of(const RunState& state, const Json& checksums) {
  Json fields = {{"format_version", kFormatVersion},
                 {"step", state.step},
                 {"updates", state.updates},
                 {"epoch", state.epoch},
                 {"rows_done", state.rows_done},
                 {"ranks", state.ranks},
                 {"random_weights", state.random_weights},
                 {"lora_alpha", state.lora_alpha},
                 {"keep", state.keep},
                 {"interim", state.interim},
                 {"files", checksums},
                 {"notes", state.metadata}};
  if (state.int4) {
    fields["int4"] = {{"group_size", state.int4->tuning.quantisation.int4_group},
                      {"only_experts", state.int4->tuning.quantise_only_experts},
                      {"dtype", state.int4->dtype == at::kFloat ? "float32" : "bfloat16"}};
  }
  fields["checksum"] = checksum_of_state(fields);
  return fields;
}

/// Under LoRA the base weights are not saved, nor ever a frozen vision tower's, unless they are
/// random and so exist in no folder.
std::vector<SavedTensor> saved_masters(Model& model, const RunState& state) {
  std::vector<SavedTensor> masters;
  for (const SectionRef& ref : sections_of(model.parameters())) {
    const ParameterSpec& spec = ref.parameter->spec();
    if ((model.lora().rank == 0 && !spec.frozen) || spec.of_adapter || spec.scores ||
        state.random_weights) {
      masters.push_back({ref.section().name, ref, ref.parameter->masters()});
    }
  }
  return masters;
}

bool holds_mtp_head(const StoredShards& masters) {
  return std::ranges::count(masters.names(), kMtpTensor) > 0;
}

}  // namespace

Checkpoint::Checkpoint(Path folder) : folder_(std::move(folder)) {
  const Path path = folder_ / kStateFile;
  if (fs::exists(path)) {
    File::open(path);  // an unreadable file throws here, so that it is not reported as damaged
  }
  Json fields;
  blame_the_files([&] { fields = read_json_object(path); });
  const Json version = fields.value("format_version", Json());
  require(!version.is_number() || version <= kFormatVersion, path.string(), " has format version ",
          version.dump(), ", but this inphase reads up to ", kFormatVersion, "; upgrade inphase");
  blame_the_files([&] {
    checksums_ = read_checksums(fields, path);
    state_ = read_state(fields, path);
  });
}

void Checkpoint::add_tensors(CheckpointWriter& writer, const RunState& state, Model& model,
                             const std::vector<SavedTensor>& optimizer) {
  writer.queue_shards(kMastersStem, saved_masters(model, state), /*as_masters=*/true);
  writer.queue_shards(kMomentsStem, optimizer, /*as_masters=*/false);
}

void Checkpoint::write_state(const Path& folder, const RunState& state, const Json& checksums) {
  write_json(folder / kStateFile, fields_of(state, checksums));
}

void Checkpoint::verify(int64_t rank, int64_t ranks) const {
  if (checksums_.empty() && rank == 0) {
    // Without checksums, only files that are missing, cut or malformed can be found.
    blame_the_files([&] {
      masters();
      moments();
    });
  }
  int64_t index = 0;
  for (const auto& [name, checksum] : checksums_) {
    if (index++ % ranks == rank) {
      verify_file(folder_ / name, checksum);
    }
  }
}

void Checkpoint::verify_masters() const {
  for (const auto& [name, checksum] : checksums_) {
    if (name.starts_with(kMastersStem)) {
      verify_file(folder_ / name, checksum);
    }
  }
}

bool Checkpoint::holds_other_files() const {
  return std::ranges::any_of(fs::directory_iterator(folder_), [&](const auto& entry) {
    const std::string name = entry.path().filename().string();
    return name != kStateFile && !checksums_.contains(name);
  });
}

StoredShards Checkpoint::masters() const {
  return {folder_, kMastersStem, state_.ranks};
}

StoredShards Checkpoint::moments() const {
  return {folder_, kMomentsStem, state_.ranks};
}

bool Checkpoint::holds_vision_tower() const {
  return std::ranges::count(masters().names(), kVisionTensor) > 0;
}

std::optional<Adapter> Checkpoint::adapter() const {
  if (state_.lora_alpha == 0) {
    return std::nullopt;
  }
  const StoredShards saved = masters();
  return Adapter::among(
      saved.names(), [&](const std::string& name) { return saved.read(name); }, state_.lora_alpha,
      folder_);
}

WeightSource Checkpoint::weights(const ModelFolder& source) const {
  const std::optional<Adapter> trained = adapter();
  StoredShards shards = masters();
  require_a_place_for_all(shards, source, trained ? trained->options() : LoraOptions());
  WeightSource saved = [shards = std::move(shards)](const Section& section, const Box& box) {
    return shards.read(section.name, section.shape, box);
  };
  if (!trained) {
    return saved;
  }
  WeightSource base =
      with_named_head(state_.random_weights ? saved : source.stored_weights(), source);
  // The adapter has learnt to fit the rounded weights.
  return trained->merged_with(state_.int4 ? rounded_to_int4(base, source, *state_.int4) : base);
}

void Checkpoint::export_to(const Path& destination, const ModelFolder& start,
                           ExportOptions options) const {
  verify_masters();
  const bool scores = std::ranges::count(masters().names(), kScoreName) > 0;
  const ModelFolder source = scores ? start.with_score_head() : start;
  options.keeps_small_changes |= state_.lora_alpha != 0;
  options.int4 = state_.lora_alpha == 0 ? state_.int4 : std::nullopt;  // merged ones are no INT4
  options.has_mtp_head = holds_mtp_head(masters());
  options.has_vision_tower = holds_vision_tower();
  const std::optional<Adapter> trained = adapter();
  const ModelFolder target = merge_target(source, trained ? trained->options() : LoraOptions());
  if (trained && state_.int4 && !target.weights().empty()) {
    options.start = rounded_to_int4(target.stored_weights(), source, *state_.int4);
  }
  export_model(target, weights(source), destination, options);
}

void Checkpoint::export_adapter(const Path& destination, const ModelFolder& source,
                                const std::string& model_name) const {
  require(state_.lora_alpha != 0, folder_.string(),
          " holds no adapter, because its run trained the whole model");
  verify_masters();
  if (const std::optional<Adapter> trained = adapter()) {
    trained->write(destination, source.prefix(), model_name);
  }
}

void Checkpoint::require_a_place_for_all(const StoredShards& masters, const ModelFolder& source,
                                         const LoraOptions& lora) const {
  Tuning tuning = Tuning::with_mtp_head(holds_mtp_head(masters));
  tuning.vision = holds_vision_tower() ? Vision::kFrozen : Vision::kNone;
  const auto whole_model = source.declare({.lora = lora, .tuning = tuning});
  std::set<std::string> places;
  for (const SectionRef& ref : sections_of(whole_model->parameters())) {
    places.insert(ref.section().name);
  }
  for (const std::string& name : masters.names()) {
    require(places.contains(name), folder_.string(), " holds ", name,
            ", which this model lacks; use the model that the run started from");
  }
}

void Checkpoint::restore(const ModelFolder& source, Model& model,
                         const std::vector<SavedTensor>& optimizer) const {
  const StoredShards saved = masters();
  require_a_place_for_all(saved, source, model.lora());
  require(state_.lora_alpha == 0 || state_.lora_alpha == model.lora().alpha, folder_.string(),
          " holds an adapter whose alpha was ", state_.lora_alpha, ", but is now ",
          model.lora().alpha);
  const StoredShards saved_moments = moments();
  const bool trains = !std::ranges::all_of(model.parameters(), &Parameter::is_frozen);
  require(!trains || saved_moments.empty() == optimizer.empty(), folder_.string(),
          " was saved with another optimizer; resume with the same one");
  const bool has_tower = holds_vision_tower();
  require(has_tower == (model.tuning().vision == Vision::kTrained) || state_.random_weights,
          folder_.string(), " was saved ", has_tower ? "with" : "without",
          " --vision train; resume in the same way");
  saved_moments.fill(optimizer);

  for (Parameter& parameter : model.parameters()) {
    if (parameter.is_packed() && state_.random_weights) {
      parameter.open(at::kCPU);
    }
  }
  // If MTP was enabled after this checkpoint, the head keeps the model folder's weights.
  std::vector<SavedTensor> wanted = saved_masters(model, state_);
  if (!holds_mtp_head(saved)) {
    std::erase_if(wanted, [](const SavedTensor& each) { return each.name.starts_with("mtp."); });
  }
  std::erase_if(wanted, [&](const SavedTensor& each) {
    return !has_tower && each.name.starts_with(kVisionPrefix);
  });
  saved.fill(wanted);
}

}  // namespace inphase
