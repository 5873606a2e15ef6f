#pragma once

#include "checkpoint/safetensors.h"
#include "layers/sections.h"

// Sharded tensors, with one file for each rank. Each shard records its offset in the whole tensor,
// so a checkpoint can be read under any parallel layout.
namespace inphase {

/// A tensor of a checkpoint, as this rank holds it.
struct SavedTensor {
  std::string name;
  SectionRef ref;
  ops::MasterWeights owned;  // shaped like the parameter's owned rows
};

/// Writes one rank's files of a checkpoint, and keeps their checksums.
struct CheckpointWriter {
  /// Queues the shards of which this rank is the first holder. Masters are stored as float32.
  void queue_shards(const std::string& stem, const std::vector<SavedTensor>& tensors,
                    bool as_masters);
  void write_json(const std::string& name, const Json& value);

  int64_t queued_bytes() const;

  /// Copies the queued tensors to the host, after which the originals may change.
  void copy_queued();
  void write_queued();

  Path folder;
  int64_t rank = 0;
  int64_t ranks = 1;
  std::map<std::string, std::string> checksums;  // by the files' names
  std::map<Path, std::vector<PendingTensor>> queued;
};

/// The headers of all ranks' files.
class StoredShards {
 public:
  StoredShards(const Path& folder, const std::string& stem, int64_t ranks);

  bool empty() const { return tensors_.empty(); }
  std::vector<std::string> names() const;

  /// Refuses a tensor that is missing or has another shape, and shards that do not cover the box.
  Tensor read(const std::string& name, const std::vector<int64_t>& shape, const Box& box) const;
  Tensor read(const std::string& name) const;

  void fill(const std::vector<SavedTensor>& tensors) const;

 private:
  struct Whole {
    std::vector<int64_t> shape;
    std::vector<std::pair<Box, StoredTensor>> shards;
  };

  const Whole& find(const std::string& name) const;

  Path source_;
  std::map<std::string, Whole> tensors_;
};

}  // namespace inphase
