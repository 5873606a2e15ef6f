#include "rl/buffer.h"

#include "checkpoint/checksums.h"

namespace inphase {
namespace {

constexpr int64_t kFormatVersion = 1;
constexpr const char* kBufferFile = "buffer.json";
constexpr const char* kArraysFile = "buffer.bin";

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
            "an array is not where it should be in ", kArraysFile);
    std::vector<uint8_t> values(bytes);
    file.read(std::exchange(end, end + bytes), values.data(), bytes);
    json = Json::binary(std::move(values));
  } else if (json.is_structured()) {
    for (Json& part : json) {
      bring_arrays_back(part, file, end);
    }
  }
}

}  // namespace

Buffer Buffer::read(const Path& folder) {
  const Path index = folder / kBufferFile;
  if (!std::filesystem::exists(index) && !std::filesystem::exists(folder / kArraysFile)) {
    return {};
  }
  Json json = read_json_object(index);
  const Json version = json.value("format_version", Json());
  require(version == kFormatVersion, index.string(), " has format version ", version.dump(),
          ", but this inphase reads ", kFormatVersion);
  const File arrays = File::open(folder / kArraysFile);
  try {
    int64_t end = 0;
    bring_arrays_back(json, arrays, end);
    return {json.at("unfinished").get<std::deque<Group>>(),
            json.at("ended").get<std::deque<Group>>()};
  } catch (const std::exception& error) {
    refuse(index.string(), " is corrupt: ", error.what());
  }
}

void Buffer::write(CheckpointWriter& writer) const {
  if (size() == 0) {
    return;
  }
  std::deque<Group> to_do = playing;
  to_do.insert(to_do.end(), unfinished.begin(), unfinished.end());
  Json json = {{"format_version", kFormatVersion}, {"unfinished", to_do}, {"ended", ended}};
  HashedFile arrays(writer.folder / kArraysFile);
  int64_t end = 0;
  move_arrays_out(json, arrays, end);
  writer.checksums[kArraysFile] = arrays.finish();
  writer.write_json(kBufferFile, json);
}

}  // namespace inphase
