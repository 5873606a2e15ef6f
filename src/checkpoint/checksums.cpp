#include "checkpoint/checksums.h"

#define XXH_INLINE_ALL
#include <arrow/vendored/xxhash.h>

#include <iomanip>
#include <vector>

namespace inphase {

class Hasher {
 public:
  Hasher() { XXH3_64bits_reset(&state_); }

  void add(const void* data, size_t bytes) { XXH3_64bits_update(&state_, data, bytes); }

  std::string checksum() const {
    return c10::str(std::hex, std::setw(16), std::setfill('0'), XXH3_64bits_digest(&state_));
  }

 private:
  XXH3_state_t state_{};
};

std::string checksum_of(std::string_view bytes) {
  Hasher hasher;
  hasher.add(bytes.data(), bytes.size());
  return hasher.checksum();
}

void verify_file(const Path& path, const std::string& checksum) {
  constexpr int64_t kChunkBytes = int64_t{4} << 20;
  if (!std::filesystem::exists(path)) {
    throw DamagedCheckpoint(path.string() + " is missing");
  }
  const File file = File::open(path);
  const int64_t size = file.size();
  std::vector<char> chunk(std::min(size, kChunkBytes));
  Hasher hasher;
  for (int64_t offset = 0; offset < size; offset += kChunkBytes) {
    const int64_t bytes = std::min(kChunkBytes, size - offset);
    file.read(offset, chunk.data(), bytes);
    hasher.add(chunk.data(), bytes);
  }
  if (hasher.checksum() != checksum) {
    throw DamagedCheckpoint(path.string() + " is corrupt: it does not match its checksum");
  }
}

HashedFile::HashedFile(const Path& path)
    : file_(File::create(path)), hasher_(std::make_unique<Hasher>()) {}

HashedFile::~HashedFile() = default;

void HashedFile::append(const void* data, int64_t bytes) {
  hasher_->add(data, bytes);
  file_.append(data, bytes);
}

std::string HashedFile::finish() {
  file_.sync();
  return hasher_->checksum();
}

}  // namespace inphase
