#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace inphase {

using Path = std::filesystem::path;
using Json = nlohmann::json;

/// Parses a JSON object of bounded depth; `source` names it in errors.
Json parse_json_object(std::string_view text, const std::string& source);
Json read_json_object(const Path& path);
void write_json(const Path& path, const Json& value);

/// An open file whose errors name it.
class File {
 public:
  static File open(const Path& path);
  static File create(const Path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  int64_t size() const;
  void read(int64_t offset, void* data, int64_t bytes) const;
  void append(const void* data, int64_t bytes);

  /// The whole file, mapped for reading. The mapping outlives this object.
  std::shared_ptr<const char> map() const;

  /// Waits until the contents are on the disk.
  void sync() const;

 private:
  File(const Path& path, int flags);

  Path path_;
  int descriptor_;
};

/// A folder that appears whole or not at all: it is filled under a hidden name, then renamed.
class StagedFolder {
 public:
  explicit StagedFolder(const Path& destination);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();

  const Path& path() const { return staging_; }

  /// Moves the folder to its destination. If it replaces a folder, it keeps the old files that it
  /// does not overwrite, since a user may have put them there.
  void commit();

 private:
  Path destination_;
  Path staging_;
};

/// Renames the folder before deleting it, so that a half-deleted one never has its name.
void remove_folder(const Path& folder);

/// Removes what killed processes left half written or half removed in `parent`.
void remove_leftovers(const Path& parent);

}  // namespace inphase
