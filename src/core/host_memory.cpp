#include "core/host_memory.h"

#include <fstream>
#include <limits>

namespace inphase {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;

/// The number after the word `key`, or without a key the number that the file begins with.
int64_t number_in(const Path& path, const std::string& key, int64_t otherwise) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::min(number, kUnlimited) : otherwise;
}

/// The names of a control group's files, and of the entries of its memory.stat.
struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  std::string stat_prefix;
};

/// The least that the group or any of its parents has left. Cached files give way on demand.
int64_t left_in_group(const Path& root, const GroupFiles& files, Path group) {
  int64_t least = kUnlimited;
  for (;; group = group.parent_path()) {
    const Path folder = root / files.mount / group;
    if (const int64_t limit = number_in(folder / files.limit, "", kUnlimited); limit < kUnlimited) {
      int64_t left = limit - number_in(folder / files.usage, "", 0);
      for (const char* cached : {"active_file", "inactive_file"}) {
        left += number_in(folder / "memory.stat", files.stat_prefix + cached, 0);
      }
      least = std::min(least, left);
    }
    if (group.empty()) {
      return least;
    }
  }
}

}  // namespace

int64_t available_host_bytes(const Path& root) {
  int64_t least = 1024 * number_in(root / "proc/meminfo", "MemAvailable:", kUnlimited / 1024);
  // Each line is ID:CONTROLLERS:PATH. Version 2 of control groups lists no controllers.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (controllers.empty() || controllers == "memory") {
      const GroupFiles files = controllers.empty()
                                   ? GroupFiles{"sys/fs/cgroup", "memory.max", "memory.current", ""}
                                   : GroupFiles{"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                                "memory.usage_in_bytes", "total_"};
      least = std::min(least, left_in_group(root, files, Path(path).relative_path()));
    }
  }
  return std::max<int64_t>(least, 0);
}

}  // namespace inphase
