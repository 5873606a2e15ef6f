#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <new>
#include <optional>
#include <string_view>

// Only torch's GPU allocator has an exception class for a failed allocation. Its CPU allocator,
// CUDA, cuBLAS and NCCL report one in the text of a general error.
namespace inphase {

/// The first line of the error that has one of the phrases.
inline std::optional<std::string_view> line_with(const std::exception& error,
                                                 std::initializer_list<std::string_view> phrases) {
  for (std::string_view rest = error.what(); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    if (std::ranges::any_of(phrases, [&](auto each) { return line.find(each) != line.npos; })) {
      return line;
    }
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  }
  return std::nullopt;
}

inline bool is_host_full(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         line_with(error, {"can't allocate memory", "Cannot allocate memory", "std::bad_alloc",
                           "Failed to CUDA host alloc"});
}

/// If the error is a failed allocation on a GPU, its line that says so.
inline std::optional<std::string_view> gpu_shortage(const std::exception& error) {
  const bool is_torchs = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
  return is_torchs ? line_with(error, {""})
                   : line_with(error, {"out of memory", "Failed to CUDA calloc",
                                       "Failed to CUDA malloc", "CUBLAS_STATUS_ALLOC_FAILED"});
}

}  // namespace inphase
