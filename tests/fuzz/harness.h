#pragma once

#include <unistd.h>

#include "core/error.h"
#include "core/files.h"

namespace inphase {

/// An empty folder for one input.
class Scratch {
 public:
  Scratch() { std::filesystem::create_directories(path_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

  void write(const std::string& name, std::string_view bytes) const {
    File::create(path_ / name).append(bytes.data(), std::ssize(bytes));
  }

 private:
  Path path_ = std::filesystem::temp_directory_path() / c10::str("inphase-fuzz-", ::getpid());
};

/// Returns whether the input was accepted. Any error but a refusal escapes, and is a finding.
template <typename Task>
bool accepts(const Task& task) {
  try {
    task();
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace inphase
