#include "checkpoint/saving.h"

#include "core/host_memory.h"

namespace inphase {
namespace {

constexpr int64_t kLeastBytesForAThread = int64_t{64} << 20;
constexpr int64_t kUsualRanksOfAHost = 8;

}  // namespace

Saving::Saving(const Path& destination, RunState state, Model& model,
               const std::vector<SavedTensor>& optimizer, const AddFiles& add_files, bool may_go_on)
    : mesh_(model.mesh()), state_(std::move(state)) {
  const RankGroup& world = mesh_.world;
  state_.ranks = world.size();
  mesh_.together([&] {
    if (world.is_first()) {
      staged_.emplace(destination);
    }
  });
  const Json name = world.share(staged_ ? staged_->path().filename().string() : "").front();
  writer_ = {destination.parent_path() / name.get<std::string>(), world.rank(), world.size()};
  mesh_.together([&] {
    Checkpoint::add_tensors(writer_, state_, model, optimizer);
    if (add_files) {
      add_files(writer_);
    }
  });
  if (may_go_on && world.any(writer_.queued_bytes() >= kLeastBytesForAThread) &&
      !world.any(!has_room_for_a_copy())) {
    mesh_.together([&] { writer_.copy_queued(); });
    writing_ = std::async(std::launch::async, [this] { write_files(); });
  } else {
    mesh_.together([&] { write_files(); });
  }
}

/// The copies of a host's ranks may take half of what is free.
bool Saving::has_room_for_a_copy() const {
  const int64_t ranks = std::min(mesh_.world.size(), kUsualRanksOfAHost);
  return 2 * ranks * writer_.queued_bytes() <= available_host_bytes();
}

void Saving::write_files() {
  writer_.write_queued();
  if (mesh_.world.size() == 1) {  // there is nobody to wait for
    commit(writer_.checksums);
  }
}

void Saving::commit(const Json& checksums) {
  if (staged_) {
    Checkpoint::write_state(writer_.folder, state_, checksums);
    staged_->commit();
  }
}

bool Saving::is_written() const {
  return !mesh_.world.any(writing_.valid() &&
                          writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
}

void Saving::finish() {
  if (writing_.valid()) {
    mesh_.together([&] { writing_.get(); });
  }
  if (mesh_.world.size() > 1) {
    Json checksums = Json::object();
    for (const Json& of_rank : mesh_.world.share(writer_.checksums)) {
      checksums.update(of_rank);
    }
    mesh_.together([&] { commit(checksums); });
  }
}

}  // namespace inphase
