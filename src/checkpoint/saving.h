#pragma once

#include <future>

#include "checkpoint/run_state.h"

namespace inphase {

/// A checkpoint that is being written. Its folder appears whole or not at all. All ranks make the
/// same calls, and write to one file system.
class Saving {
 public:
  using AddFiles = std::function<void(CheckpointWriter& writer)>;

  /// With `may_go_on`, a large checkpoint is copied to the host if every rank has room, and a
  /// thread writes it while the model changes. Otherwise tensors stream to the disk one at a time.
  Saving(const Path& destination, RunState state, Model& model,
         const std::vector<SavedTensor>& optimizer, const AddFiles& add_files, bool may_go_on);

  bool is_in_background() const { return writing_.valid(); }

  /// Whether `finish` would not wait.
  bool is_written() const;

  /// Waits for the files, and gives the folder its name. Throws whatever the writing met with.
  void finish();

 private:
  bool has_room_for_a_copy() const;
  void write_files();
  void commit(const Json& checksums);

  const Mesh& mesh_;
  RunState state_;
  std::optional<StagedFolder> staged_;  // the first rank's
  CheckpointWriter writer_;
  std::future<void> writing_;  // last, so that the thread ends before the rest goes
};

}  // namespace inphase
