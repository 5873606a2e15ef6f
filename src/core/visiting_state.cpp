#include "core/visiting_state.h"

#include <algorithm>

namespace inphase {
namespace {

/// Visitors split up the free memory, and some of its pieces are then too small to use.
int64_t gaps_beside(int64_t bytes) {
  return bytes / 8;
}

}  // namespace

void VisitingState::expand_segments(at::Device device) {
  if (device.is_cuda() && !expandable_) {
    expandable_.emplace();
  }
}

size_t VisitingState::add(const std::vector<Tensor*>& tensors, at::Device device) {
  expand_segments(device);
  Visitor& visitor = visitors_.emplace_back(Visitor{tensors, device});
  for (const Tensor* tensor : tensors) {
    visitor.bytes += static_cast<int64_t>(tensor->nbytes());
  }
  return visitors_.size() - 1;
}

int64_t VisitingState::bytes_with_gaps() const {
  return bytes_ + gaps_beside(bytes_);
}

void VisitingState::fetch_ahead(int64_t in_use, int64_t limit, int64_t spare_traffic) {
  limit_ = limit;
  spare_traffic_ += spare_traffic;
  for (Visitor& visitor : visitors_) {
    if (visitor.place != Place::kHost) {
      continue;
    }
    in_use += visitor.bytes;
    if (visitor.bytes > spare_traffic_ || in_use + gaps_beside(bytes_ + visitor.bytes) > limit) {
      spare_traffic_ = std::min(spare_traffic_, visitor.bytes);  // idle time is lost
      return;
    }
    spare_traffic_ -= visitor.bytes;
    visitor.place = Place::kArriving;
    bytes_ += visitor.bytes;
    for (const Tensor* on_host : visitor.tensors) {
      visitor.others.push_back(at::empty_like(*on_host, at::device(visitor.device)));
      visitor.transfers.emplace_back(visitor.others.back(), *on_host);
    }
  }
}

void VisitingState::begin_update() {
  spare_traffic_ = 0;
  for (Visitor& visitor : visitors_) {
    TORCH_CHECK(visitor.place == Place::kHost || visitor.place == Place::kArriving,
                "the optimizer's state has not left since the last update");
    visitor.is_late = !std::ranges::all_of(visitor.transfers, &Transfer::is_done);
  }
}

void VisitingState::before_updating(size_t weight) {
  if (Visitor& visitor = visitors_[weight]; visitor.place == Place::kArriving) {
    visitor.transfers.clear();
    visitor.swap_sides();
    visitor.place = Place::kDevice;
  }
}

void VisitingState::after_updating(size_t weight) {
  if (visitors_[weight].is_late) {
    visitors_[weight].start_leaving();
  }
}

void VisitingState::end_update() {
  for (size_t weight = 0; weight < visitors_.size(); ++weight) {
    after_updating(weight);
  }
  finish_leaving();
}

void VisitingState::start_leaving() {
  std::ranges::for_each(visitors_, &Visitor::start_leaving);
}

void VisitingState::make_room(int64_t in_use) {
  for (Visitor& visitor : visitors_) {
    if (bytes_ == 0 || in_use + gaps_beside(bytes_) <= limit_) {
      return;
    }
    in_use -= visitor.place == Place::kHost ? 0 : visitor.bytes;
    let_go(visitor);
  }
}

void VisitingState::finish_leaving() {
  for (Visitor& visitor : visitors_) {
    if (visitor.place == Place::kLeaving) {
      let_go(visitor);
    }
  }
}

void VisitingState::leave() {
  start_leaving();
  for (Visitor& visitor : visitors_) {
    let_go(visitor);
  }
}

void VisitingState::let_go(Visitor& visitor) {
  visitor.start_leaving();
  if (visitor.place == Place::kLeaving) {
    std::ranges::for_each(visitor.transfers, &Transfer::finish);
    visitor.swap_sides();
  }
  bytes_ -= visitor.place == Place::kHost ? 0 : visitor.bytes;
  visitor.transfers.clear();
  visitor.others.clear();
  visitor.place = Place::kHost;
}

void VisitingState::Visitor::swap_sides() {
  for (size_t index = 0; index < tensors.size(); ++index) {
    std::swap(*tensors[index], others[index]);
  }
}

void VisitingState::Visitor::start_leaving() {
  if (place == Place::kDevice) {
    for (size_t index = 0; index < tensors.size(); ++index) {
      transfers.emplace_back(others[index], *tensors[index]);
    }
    place = Place::kLeaving;
  }
}

}  // namespace inphase
