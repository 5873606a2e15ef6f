#include "checkpoint/history.h"

#include <charconv>
#include <iomanip>

namespace inphase {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckpointsFolder = "checkpoints";
constexpr std::string_view kStepPrefix = "step-";

std::optional<int64_t> step_in_name(const Path& folder) {
  const std::string name = folder.filename().string();
  if (!name.starts_with(kStepPrefix)) {
    return std::nullopt;
  }
  int64_t step = 0;
  const char* end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data() + kStepPrefix.size(), end, step);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(step) : std::nullopt;
}

Checkpoint open_listed(const Path& folder) {
  Checkpoint checkpoint(folder);
  if (step_in_name(folder) != checkpoint.state().step) {
    throw DamagedCheckpoint(c10::str(folder.string(), " holds the state of step ",
                                     checkpoint.state().step, ", not of the step in its name"));
  }
  return checkpoint;
}

/// Newest first.
std::vector<Checkpoint> readable_checkpoints(const Path& out) {
  std::vector<Checkpoint> all;
  for (const Path& folder : list_checkpoints(out)) {
    try {
      all.push_back(open_listed(folder));
    } catch (const InputError&) {
      continue;  // what cannot be read is neither counted nor removed
    }
  }
  return all;
}

bool is_prunable(const Checkpoint& checkpoint, int64_t keep) {
  const RunState& state = checkpoint.state();
  return (state.interim || (state.keep > 0 && state.keep <= keep)) &&
         !checkpoint.holds_other_files();
}

[[noreturn]] void refuse_all_damaged(const Path& out, const std::string& fault) {
  refuse(fault, ", and no earlier checkpoint is sound. Restore it from a copy, or remove ",
         (out / kCheckpointsFolder).string(), " to train from the start");
}

/// What any rank finds wrong with the checkpoint; empty if it is sound.
std::string find_fault(const Path& folder, const Mesh& mesh) {
  std::string own;
  mesh.together([&] {
    try {
      open_listed(folder).verify(mesh.world.rank(), mesh.world.size());
    } catch (const DamagedCheckpoint& damage) {
      own = damage.what();
    }
  });
  for (const Json& fault : mesh.world.share(own)) {
    if (!fault.get<std::string>().empty()) {
      return fault.get<std::string>();
    }
  }
  return "";
}

/// Renames the folder so that resuming and pruning ignore it, and returns the new path.
Path set_aside(const Path& folder) {
  const Path stem = folder.parent_path() / ("damaged-" + folder.filename().string());
  Path place = stem;
  for (int64_t number = 2; fs::exists(place); ++number) {
    place = c10::str(stem.string(), "-", number);
  }
  fs::rename(folder, place);
  return place;
}

}  // namespace

Path checkpoint_folder(const Path& out, int64_t step) {
  return out / kCheckpointsFolder / c10::str(kStepPrefix, std::setw(6), std::setfill('0'), step);
}

std::vector<Path> list_checkpoints(const Path& out) {
  std::vector<Path> folders;
  if (fs::is_directory(out / kCheckpointsFolder)) {
    for (const auto& entry : fs::directory_iterator(out / kCheckpointsFolder)) {
      if (step_in_name(entry.path())) {
        folders.push_back(entry.path());
      }
    }
  }
  std::ranges::sort(folders, std::greater{},
                    [](const Path& folder) { return std::pair(step_in_name(folder), folder); });
  return folders;
}

std::optional<Checkpoint> latest_checkpoint(const Path& out) {
  std::vector<std::string> faults;
  for (const Path& folder : list_checkpoints(out)) {
    try {
      return open_listed(folder);
    } catch (const DamagedCheckpoint& damage) {
      faults.emplace_back(damage.what());
    }
  }
  if (!faults.empty()) {
    refuse_all_damaged(out, faults.front());
  }
  return std::nullopt;
}

Resumption find_sound_checkpoint(const Path& out, const Mesh& mesh) {
  std::vector<Path> folders;
  mesh.together([&] { folders = list_checkpoints(out); });
  Json names = Json::array();
  for (const Path& folder : folders) {
    names.push_back(folder.filename().string());
  }
  require(std::ranges::count(mesh.world.share(names), names) == mesh.world.size(),
          "the ranks see different checkpoints in ", out.string(),
          ", which must be on a file system that they all share");
  if (folders.empty()) {
    return {};
  }

  std::vector<std::string> faults;
  for (const Path& folder : folders) {
    std::string fault = find_fault(folder, mesh);
    if (fault.empty()) {
      break;
    }
    faults.push_back(std::move(fault));
  }
  if (faults.size() == folders.size()) {
    refuse_all_damaged(out, faults.front());
  }
  Resumption found;
  mesh.together([&] {
    found.checkpoint.emplace(folders[faults.size()]);
    for (size_t index = 0; index < faults.size() && mesh.world.is_first(); ++index) {
      found.remarks.push_back(c10::str(faults[index], "; that checkpoint is set aside as ",
                                       set_aside(folders[index]).filename().string()));
    }
  });
  return found;
}

std::vector<Checkpoint> prunable_checkpoints(const Path& out, int64_t keep) {
  std::vector<Checkpoint> found = readable_checkpoints(out);
  std::erase_if(found, [&](const Checkpoint& each) { return !is_prunable(each, keep); });
  return found;
}

void prune_checkpoints(const Path& out, int64_t keep) {
  const std::vector<Checkpoint> all = readable_checkpoints(out);
  int64_t regular = std::ranges::count_if(all, [](auto& each) { return !each.state().interim; });
  int64_t left = std::ssize(all);
  const int64_t fewest = keep == 1 ? 1 : 2;  // keep a fallback in case the newest is damaged
  for (size_t index = all.size(); index-- > 1;) {
    const RunState& state = all[index].state();
    const bool is_spare = state.interim ? left > fewest : regular > keep;
    regular -= state.interim ? 0 : 1;
    if (is_spare && is_prunable(all[index], keep)) {
      remove_folder(all[index].folder());
      --left;
    }
  }
}

}  // namespace inphase
