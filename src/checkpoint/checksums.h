#pragma once

#include <memory>

#include "core/error.h"
#include "core/files.h"

// A checksum is the 64-bit XXH3 hash of some bytes, as 16 hexadecimal digits.
namespace inphase {

/// A checkpoint's files are not what was written.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

std::string checksum_of(std::string_view bytes);

/// Throws DamagedCheckpoint unless the file is there and has this checksum.
void verify_file(const Path& path, const std::string& checksum);

class Hasher;

/// A new file whose checksum is computed as it is written.
class HashedFile {
 public:
  explicit HashedFile(const Path& path);
  ~HashedFile();

  void append(const void* data, int64_t bytes);

  /// Waits until the contents are on the disk, and returns their checksum.
  std::string finish();

 private:
  File file_;
  std::unique_ptr<Hasher> hasher_;
};

}  // namespace inphase
