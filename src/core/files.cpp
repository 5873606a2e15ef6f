#include "core/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace inphase {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxJsonBytes = int64_t{100} << 20;
constexpr int kMaxJsonDepth = 64;
constexpr std::string_view kHiddenPrefix = ".inphase-partial-";
constexpr std::string_view kDisplacedPrefix = ".inphase-displaced-";

[[noreturn]] void refuse_errno(const char* action, const Path& path) {
  const std::string reason = std::generic_category().message(errno);
  refuse("cannot ", action, " ", path.string(), ": ", reason);
}

Path hidden_sibling(const Path& folder, const char* purpose) {
  return folder.parent_path() /
         c10::str(kHiddenPrefix, purpose, "-", ::getpid(), "-", folder.filename().string());
}

/// Links or copies into `to` the files of `from` that it lacks.
void carry_over(const Path& from, const Path& to) {
  for (const auto& entry : fs::directory_iterator(from)) {
    const Path place = to / entry.path().filename();
    if (!entry.is_symlink() && entry.is_directory() && !fs::is_regular_file(place)) {
      fs::create_directory(place);
      carry_over(entry.path(), place);
    } else if (!fs::exists(place)) {
      std::error_code has_no_links;
      fs::create_hard_link(entry.path(), place, has_no_links);
      if (has_no_links) {
        fs::copy(entry.path(), place, fs::copy_options::copy_symlinks);
      }
    }
  }
}

/// The old folder's temporary name, on file systems without an atomic exchange.
Path displaced(const Path& folder) {
  return folder.parent_path() / c10::str(kDisplacedPrefix, folder.filename().string());
}

/// Completes or rolls back a replacement of the folder, even if its process was killed.
void settle_replacement(const Path& folder) {
  if (fs::exists(folder)) {
    remove_folder(displaced(folder));
  } else if (fs::exists(displaced(folder))) {
    fs::rename(displaced(folder), folder);
  }
}

/// A separate scan, because the parser's depth callback is quadratic in an object's size.
bool is_too_deep(std::string_view json) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < json.size() && depth <= kMaxJsonDepth; ++at) {
    const char sign = json[at];
    if (sign == '"') {
      in_string = !in_string;
    } else if (in_string) {
      at += sign == '\\' ? 1 : 0;
    } else if (sign == '[' || sign == '{') {
      ++depth;
    } else if (sign == ']' || sign == '}') {
      --depth;
    }
  }
  return depth > kMaxJsonDepth;
}

}  // namespace

Json parse_json_object(std::string_view text, const std::string& source) {
  require(!is_too_deep(text), source, " is nested more than ", kMaxJsonDepth, " deep");
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse(source, " is not valid JSON: ", message.substr(message.find("] ") + 2));
  }
  require(value.is_object(), source, " must hold a JSON object, but holds ", value.type_name());
  return value;
}

Json read_json_object(const Path& path) {
  const File file = File::open(path);
  const int64_t bytes = file.size();
  require(bytes <= kMaxJsonBytes, path.string(), " has ", bytes, " bytes; the limit is 100 MiB");
  std::string text(bytes, '\0');
  file.read(0, text.data(), bytes);
  require(!text.starts_with("\xff\xfe") && !text.starts_with("\xfe\xff"), path.string(),
          " is in UTF-16, which transformers cannot read either; save it as UTF-8");
  return parse_json_object(text, path.string());
}

void write_json(const Path& path, const Json& value) {
  const std::string text = value.dump(2) + "\n";
  File::create(path).append(text.data(), std::ssize(text));
}

File File::open(const Path& path) {
  return {path, O_RDONLY};
}

File File::create(const Path& path) {
  return {path, O_WRONLY | O_CREAT | O_TRUNC};
}

File::File(const Path& path, int flags)
    : path_(path), descriptor_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    refuse_errno(flags == O_RDONLY ? "open" : "create", path);
  }
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) {
    ::close(descriptor_);
  }
}

int64_t File::size() const {
  require(!fs::is_directory(path_), path_.string(), " is a folder, not a file");
  return ::lseek(descriptor_, 0, SEEK_END);
}

void File::read(int64_t offset, void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const auto count =
        ::pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) {
      refuse_errno("read", path_);
    }
    require(count != 0, path_.string(), " is cut short: it ends at byte ", offset + done);
    done += std::max<int64_t>(count, 0);
  }
}

std::shared_ptr<const char> File::map() const {
  const int64_t bytes = size();
  void* start = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (start == MAP_FAILED) {
    refuse_errno("map", path_);
  }
  return {static_cast<char*>(start), [bytes](char* mapped) { ::munmap(mapped, bytes); }};
}

void File::append(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const auto count = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (count < 0 && errno != EINTR) {
      refuse_errno("write", path_);
    }
    done += std::max<int64_t>(count, 0);
  }
}

void File::sync() const {
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) {
    refuse_errno("write", path_);
  }
}

StagedFolder::StagedFolder(const Path& destination)
    : destination_(fs::weakly_canonical(fs::absolute(destination))) {
  if (!destination_.has_filename()) {
    destination_ = destination_.parent_path();
  }
  staging_ = hidden_sibling(destination_, "new");
  fs::remove_all(staging_);
  fs::create_directories(staging_);
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
}

void StagedFolder::commit() {
  for (const auto& entry : fs::recursive_directory_iterator(staging_)) {
    File::open(entry.path()).sync();
  }
  settle_replacement(destination_);
  const bool replaces = fs::is_directory(destination_);
  if (replaces) {
    carry_over(destination_, staging_);
  }
  File::open(staging_).sync();
  // After an exchange the old folder has the staging name, so the destructor deletes it.
  if (!replaces || ::renameat2(AT_FDCWD, staging_.c_str(), AT_FDCWD, destination_.c_str(),
                               RENAME_EXCHANGE) != 0) {
    if (replaces) {
      fs::rename(destination_, displaced(destination_));
    }
    fs::rename(staging_, destination_);
  }
  File::open(destination_.parent_path()).sync();
  settle_replacement(destination_);
}

void remove_folder(const Path& folder) {
  if (fs::exists(folder)) {
    const Path doomed = hidden_sibling(folder, "old");
    fs::remove_all(doomed);
    fs::rename(folder, doomed);
    fs::remove_all(doomed);
  }
}

void remove_leftovers(const Path& parent) {
  if (!fs::is_directory(parent)) {
    return;
  }
  for (const auto& entry : fs::directory_iterator(parent)) {
    if (entry.path().filename().string().starts_with(kHiddenPrefix)) {
      fs::remove_all(entry.path());
    }
  }
}

}  // namespace inphase
