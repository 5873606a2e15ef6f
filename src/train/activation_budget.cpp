#include "train/activation_budget.h"

#include "core/device.h"

namespace inphase {

Recompute parse_recompute(const std::string& name) {
  if (name == "auto") {
    return Recompute::kWhenMemoryIsShort;
  }
  require(name == "all" || name == "none", "unknown recompute '", name, "'; use auto, all or none");
  return name == "all" ? Recompute::kAll : Recompute::kNone;
}

ActivationBudget::ActivationBudget(const Model& model, Recompute recompute)
    : mesh_(model.mesh()),
      device_(model.device()),
      recompute_(recompute),
      blocks_(std::ssize(model.blocks())) {
  if (device_.is_cuda()) {
    // Leave a margin for fragmentation in the caching allocator.
    const int64_t total = available_bytes(device_) + memory_use(device_).current;
    capacity_ = total - total / (model.parameters().visiting_state().expands_segments() ? 48 : 24);
  }
}

void ActivationBudget::start_pass(int64_t reserved) {
  reserved_ = reserved;
  largest_block_ = 0;
  room_before_ = room();
  dropped_.clear();
}

bool ActivationBudget::keep_next_block(int64_t passing, int64_t inputs) {
  const bool keeps = recompute_ == Recompute::kWhenMemoryIsShort
                         ? has_room_for_block(room() + passing, inputs)
                         : recompute_ == Recompute::kNone;
  dropped_.push_back(keeps ? 0 : 1);
  return keeps;
}

std::vector<bool> ActivationBudget::agree_on_kept() const {
  const Tensor dropped = at::tensor(at::ArrayRef(dropped_));
  mesh_.tp.sum_on_host(dropped);
  // EP and CP groups need not nest, so under EP the decision is made across all replicas.
  (mesh_.ep.size() > 1 ? mesh_.replicas : mesh_.cp).sum_on_host(dropped);
  std::vector<bool> kept;
  for (const int64_t ranks : std::span(dropped.const_data_ptr<int64_t>(), dropped_.size())) {
    kept.push_back(ranks == 0);
  }
  return kept;
}

bool ActivationBudget::has_room_for_block(int64_t now, int64_t inputs) {
  largest_block_ = std::max(largest_block_, room_before_ - now);
  room_before_ = now;
  // Leave room for this block, and for one recomputed block with its gradients. The last block's
  // gradients come before any block is recomputed, and then it has made room.
  const bool is_last = std::ssize(dropped_) + 1 == blocks_;
  return now > reserved_ - inputs + (is_last ? 2 : 3) * largest_block_;
}

int64_t ActivationBudget::room() const {
  return device_.is_cuda() ? capacity_ - memory_use(device_).current : available_bytes(device_);
}

}  // namespace inphase
