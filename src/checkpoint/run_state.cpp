#include "checkpoint/run_state.h"

#include <charconv>
#include <iomanip>
#include <set>

#include "core/device.h"
#include "core/error.h"

namespace inphase {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormatVersion = 1;
constexpr const char* kCheckpointsFolder = "checkpoints";
constexpr const char* kStateFile = "state.json";
constexpr const char* kMastersStem = "weights";
constexpr const char* kMomentsStem = "optimizer";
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
  const ConfigFields typed(fields, path.string());
  return {
      .step = count("step"),
      .updates = count("updates"),
      .epoch = count("epoch"),
      .rows_done = count("rows_done"),
      .ranks = count("ranks"),
      .random_weights = fields.value("random_weights", Json()) == true,
      .lora_alpha = fields.value("lora_alpha", Json(0)) == 0 ? 0 : typed.number("lora_alpha"),
      .int4 = read_int4(typed),
      .notes = notes.get<std::string>(),
  };
}

void write_state(const Path& path, const RunState& state) {
  Json fields = {{"format_version", kFormatVersion},
                 {"step", state.step},
                 {"updates", state.updates},
                 {"epoch", state.epoch},
                 {"rows_done", state.rows_done},
                 {"ranks", state.ranks},
                 {"random_weights", state.random_weights},
                 {"lora_alpha", state.lora_alpha},
                 {"notes", state.notes}};
  if (state.int4) {
    fields["int4"] = {{"group_size", state.int4->tuning.quantisation.int4_group},
                      {"only_experts", state.int4->tuning.quantise_only_experts},
                      {"dtype", state.int4->dtype == at::kFloat ? "float32" : "bfloat16"}};
  }
  write_json(path, fields);
}

/// The weights under an adapter are left in the model's own folder, unless it has none.
std::vector<SavedTensor> saved_masters(Model& model, const RunState& state) {
  std::vector<SavedTensor> masters;
  for (const SectionRef& ref : sections_of(model.parameters())) {
    if (model.lora().rank == 0 || ref.parameter->spec().of_adapter || state.random_weights) {
      masters.push_back({ref.section().name, ref, ref.parameter->owned()});
    }
  }
  return masters;
}

void remove_all_but_last(const Path& out, int64_t keep) {
  auto all = list_checkpoints(out);
  while (keep > 0 && std::ssize(all) > keep) {
    remove_folder(all.extract(all.begin()).mapped());
  }
}

bool holds_predictor(const StoredPieces& masters) {
  return std::ranges::count(masters.names(), kPredictorTensor) > 0;
}

}  // namespace

Checkpoint::Checkpoint(Path folder)
    : folder_(std::move(folder)), state_(read_state(folder_ / kStateFile)) {}

void Checkpoint::save(const Path& out, const RunState& state, Model& model,
                      const std::vector<SavedTensor>& optimizer, int64_t keep,
                      const std::function<void(const Path& folder)>& add_files) {
  const Mesh& mesh = model.mesh();
  const RankGroup& world = mesh.world;
  std::optional<StagedFolder> staged;  // the first rank's
  mesh.together([&] {
    if (world.is_first()) {
      remove_leftovers(out / kCheckpointsFolder);
      staged.emplace(out / kCheckpointsFolder /
                     c10::str(kStepPrefix, std::setw(6), std::setfill('0'), state.step));
    }
  });
  const Json name = world.share(staged ? staged->path().filename().string() : "").front();
  const Path folder = out / kCheckpointsFolder / name.get<std::string>();
  mesh.together([&] {
    const auto file = [&](const char* stem) {
      return piece_file(folder, stem, world.rank(), world.size());
    };
    write_pieces(file(kMastersStem), saved_masters(model, state), /*as_masters=*/true);
    write_pieces(file(kMomentsStem), optimizer, /*as_masters=*/false);
    add_files(folder);
  });
  mesh.together([&] {
    if (staged) {
      RunState written = state;
      written.ranks = world.size();
      write_state(folder / kStateFile, written);
      staged->commit();
      remove_all_but_last(out, keep);
    }
  });
}

std::optional<Checkpoint> Checkpoint::latest(const Path& out) {
  const auto all = list_checkpoints(out);
  if (all.empty()) {
    return std::nullopt;
  }
  return Checkpoint(all.rbegin()->second);
}

StoredPieces Checkpoint::masters() const {
  return {folder_, kMastersStem, state_.ranks};
}

StoredPieces Checkpoint::moments() const {
  return {folder_, kMomentsStem, state_.ranks};
}

std::optional<Adapter> Checkpoint::adapter() const {
  if (state_.lora_alpha == 0) {
    return std::nullopt;
  }
  const StoredPieces saved = masters();
  return Adapter::among(
      saved.names(), [&](const std::string& name) { return saved.read(name); }, state_.lora_alpha,
      folder_);
}

WeightSource Checkpoint::weights(const ModelFolder& source) const {
  const std::optional<Adapter> trained = adapter();
  StoredPieces pieces = masters();
  require_a_place_for_all(pieces, source, trained ? trained->options() : LoraOptions());
  WeightSource saved = [pieces = std::move(pieces)](const Section& section, const Box& box) {
    return pieces.read(section.name, section.shape, box);
  };
  if (!trained) {
    return saved;
  }
  return trained->merged_with(state_.random_weights ? saved : source.stored_weights());
}

void Checkpoint::export_to(const Path& destination, const ModelFolder& source,
                           ExportOptions options) const {
  options.int4 = state_.int4;
  options.has_predictor = holds_predictor(masters());
  export_model(source, weights(source), destination, options);
}

void Checkpoint::require_a_place_for_all(const StoredPieces& masters, const ModelFolder& source,
                                         const LoraOptions& lora) const {
  const auto whole_model =
      source.declare({.lora = lora, .tuning = Tuning::with_predictor(holds_predictor(masters))});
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
  const StoredPieces saved = masters();
  require_a_place_for_all(saved, source, model.lora());
  const StoredPieces saved_moments = moments();
  const bool trains = !std::ranges::all_of(model.parameters(), &Parameter::is_frozen);
  require(!trains || saved_moments.empty() == optimizer.empty(), folder_.string(),
          " was saved with another optimizer; resume with the same one");
  saved_moments.fill(optimizer);

  // A run may begin to draft with the MTP head later on. That then keeps its folder's values.
  std::vector<SavedTensor> wanted = saved_masters(model, state_);
  if (!holds_predictor(saved)) {
    std::erase_if(wanted, [](const SavedTensor& each) { return each.name.starts_with("mtp."); });
  }
  saved.fill(wanted);
}

}  // namespace inphase
