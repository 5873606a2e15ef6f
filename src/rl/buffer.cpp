#include "rl/buffer.h"

#include <iomanip>

#include "checkpoint/checksums.h"
#include "rl/replicas.h"

namespace inphase {
namespace {

// One replica's groups are a part: STEM.json, with its arrays in STEM.bin. A lone replica's part
// has the plain stem. With several, each part is numbered, and the plain STEM.json is their index.
constexpr const char* kStem = "buffer";
constexpr int64_t kPartVersion = 1;
constexpr int64_t kIndexVersion = 2;

std::string stem_of_part(int64_t replica) {
  return c10::str(kStem, "-", std::setw(5), std::setfill('0'), replica);
}

/// Moves each binary value into `file`, and replaces it with its offset and size.
void move_arrays_out(Json& json, HashedFile& file, int64_t& end) {
  if (json.is_binary()) {
    const int64_t bytes = std::ssize(json.get_binary());
    file.append(json.get_binary().data(), bytes);
    json = {{"offset", std::exchange(end, end + bytes)}, {"bytes", bytes}};
  } else if (json.is_structured()) {
    for (Json& part : json) {
      move_arrays_out(part, file, end);
    }
  }
}

void bring_arrays_back(Json& json, const File& file, int64_t& end) {
  if (json.is_object() && json.contains("offset")) {
    const auto bytes = json.at("bytes").get<int64_t>();
    require(json["offset"] == end && bytes >= 0 && bytes <= file.size() - end,
            "an array is not where it should be in the .bin file");
    std::vector<uint8_t> values(bytes);
    file.read(std::exchange(end, end + bytes), values.data(), bytes);
    json = Json::binary(std::move(values));
  } else if (json.is_structured()) {
    for (Json& part : json) {
      bring_arrays_back(part, file, end);
    }
  }
}

Json read_versioned(const Path& path) {
  Json json = read_json_object(path);
  const Json version = json.value("format_version", Json());
  require(version == kPartVersion || version == kIndexVersion, path.string(),
          " has format version ", version.dump(), ", but this inphase reads up to ", kIndexVersion);
  return json;
}

Buffer read_part(const Path& path, Json json) {
  const File arrays = File::open(Path(path).replace_extension(".bin"));
  try {
    int64_t end = 0;
    bring_arrays_back(json, arrays, end);
    return {json.at("unfinished").get<std::deque<Group>>(),
            json.at("ended").get<std::deque<Group>>()};
  } catch (const std::exception& error) {
    refuse(path.string(), " is corrupt: ", error.what());
  }
}

/// Groups without their contents, each held by the replica that saved it.
Buffer read_index(const Path& path, const Json& json) {
  Buffer buffer;
  try {
    for (const auto& [key, groups] :
         {std::pair("unfinished", &buffer.unfinished), std::pair("ended", &buffer.ended)}) {
      for (const Json& entry : json.at(key)) {
        groups->push_back({.id = entry.at("id").get<int64_t>(),
                           .row = entry.at("row").get<int64_t>(),
                           .holder = entry.at("part").get<uint32_t>()});
      }
    }
  } catch (const std::exception& error) {
    refuse(path.string(), " is corrupt: ", error.what());
  }
  return buffer;
}

/// Gives each part to one of the present replicas, which alone reads it.
void read_own_parts(const Path& folder, const Mesh& mesh, Buffer& buffer) {
  std::map<int64_t, Buffer> parts;
  for (const auto list : {&Buffer::unfinished, &Buffer::ended}) {
    for (Group& group : buffer.*list) {
      const int64_t part = std::exchange(group.holder, group.holder % mesh.replicas.size());
      if (!holds(mesh, group)) {
        continue;
      }
      const Path path = folder / (stem_of_part(part) + ".json");
      if (!parts.contains(part)) {
        parts[part] = read_part(path, read_versioned(path));
      }
      std::deque<Group>& saved = parts[part].*list;
      require(!saved.empty() && saved.front().id == group.id, path.string(),
              " is corrupt: it lacks the group ", group.id);
      saved.front().holder = group.holder;
      group = std::move(saved.front());
      saved.pop_front();
    }
  }
}

/// Running episodes are saved as unfinished. `entry_of` may return null to leave a group out.
Json list_groups(const Buffer& buffer, int64_t version,
                 const std::function<Json(const Group&)>& entry_of) {
  Json json = {
      {"format_version", version}, {"unfinished", Json::array()}, {"ended", Json::array()}};
  for (const std::deque<Group>* groups : {&buffer.playing, &buffer.unfinished, &buffer.ended}) {
    for (const Group& group : *groups) {
      if (Json entry = entry_of(group); !entry.is_null()) {
        json[groups == &buffer.ended ? "ended" : "unfinished"].push_back(std::move(entry));
      }
    }
  }
  return json;
}

}  // namespace

Buffer Buffer::read(const Path& folder, const Mesh& mesh) {
  const Path path = folder / c10::str(kStem, ".json");
  if (!std::filesystem::exists(path) &&
      !std::filesystem::exists(folder / c10::str(kStem, ".bin"))) {
    return {};
  }
  Json json = read_versioned(path);
  if (json["format_version"] == kIndexVersion) {
    Buffer buffer = read_index(path, json);
    read_own_parts(folder, mesh, buffer);
    return buffer;
  }
  Buffer buffer = read_part(path, std::move(json));
  int64_t dealt = 0;
  for (const auto list : {&Buffer::unfinished, &Buffer::ended}) {
    for (Group& group : buffer.*list) {
      group.holder = dealt++ % mesh.replicas.size();
      if (!holds(mesh, group)) {
        group = {.id = group.id, .row = group.row, .holder = group.holder};
      }
    }
  }
  return buffer;
}

void Buffer::write(CheckpointWriter& writer, const Mesh& mesh) const {
  if (size() == 0 || !leads_replica(mesh)) {
    return;
  }
  const bool has_index = mesh.replicas.size() > 1;
  if (has_index && mesh.replicas.is_first()) {
    const auto entry_of = [](const Group& group) {
      return Json{{"id", group.id}, {"row", group.row}, {"part", group.holder}};
    };
    writer.write_json(c10::str(kStem, ".json"), list_groups(*this, kIndexVersion, entry_of));
  }
  const std::string stem = has_index ? stem_of_part(mesh.replicas.rank()) : kStem;
  Json json = list_groups(*this, kPartVersion, [&](const Group& group) {
    return holds(mesh, group) ? Json(group) : Json();
  });
  HashedFile arrays(writer.folder / (stem + ".bin"));
  int64_t end = 0;
  move_arrays_out(json, arrays, end);
  writer.checksums[stem + ".bin"] = arrays.finish();
  writer.write_json(stem + ".json", json);
}

}  // namespace inphase
