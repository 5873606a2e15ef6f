// Any bytes, as a file of weights and as one of a checkpoint's pieces.

#include "checkpoint/shards.h"
#include "harness.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace inphase;
  const Scratch folder;
  folder.write("weights.safetensors", {reinterpret_cast<const char*>(data), size});
  accepts([&] {
    for (const auto& entry : read_safetensors(folder.path() / "weights.safetensors")) {
      entry.second.read_bytes();
      accepts([&] { entry.second.read(); });
    }
    const StoredShards pieces(folder.path(), "weights", /*ranks=*/1);
    for (const std::string& name : pieces.names()) {
      accepts([&] { pieces.read(name); });
    }
  });
  return 0;
}
