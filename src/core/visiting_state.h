#pragma once

#include <optional>
#include <vector>

#include "core/device.h"
#include "core/transfer.h"

namespace inphase {

/// Optimizer state that is offloaded, but is on the GPU around each update. It arrives during the
/// last backward passes, into the memory that activations leave. It goes back during whatever comes
/// next, which is sampling or the first forward pass.
///
/// The owner's tensors always hold the present values, on one side or the other. So they may be
/// read at any time. Call `leave` before writing to them outside an update.
class VisitingState {
 public:
  /// Adds the owner's tensors for one weight, which are on the host. They must stay at these
  /// addresses. Returns the weight's number. Updates should take the weights in this order.
  size_t add(const std::vector<Tensor*>& tensors, at::Device device);

  bool is_empty() const { return visitors_.empty(); }

  /// What it takes on the GPU now.
  int64_t bytes() const { return bytes_; }
  int64_t bytes_with_gaps() const;

  /// Visitors lie among the activations, so `add` gives the allocator expandable segments. Those
  /// are slow to give back to the driver, and need not be, since anything fits in them.
  void expand_segments(at::Device device);
  bool expands_segments() const { return expandable_ && expandable_->is_on(); }

  /// Fetches as much as keeps the GPU's bytes `in_use` well within `limit`. `spare_traffic` is what
  /// the bus has had time for since the last call, so that no other copy waits behind these.
  void fetch_ahead(int64_t in_use, int64_t limit, int64_t spare_traffic);

  /// Call at the start of an update, with the GPU idle. What has arrived by then will stay. The
  /// rest goes back during the update, while the bus is busy fetching anyway.
  void begin_update();

  /// Gives the owner the copies that were fetched for a weight, if any.
  void before_updating(size_t weight);
  void after_updating(size_t weight);
  void end_update();

  /// Starts to copy the state to the host. It keeps its memory until one of the next three calls.
  /// Freeing any memory to the driver waits for these copies, so do that first.
  void start_leaving();

  /// Lets go of as much as `fetch_ahead` would not have fetched at this level of use.
  void make_room(int64_t in_use);

  /// Lets go of whatever has started to leave.
  void finish_leaving();
  void leave();

 private:
  enum class Place : uint8_t { kHost, kArriving, kDevice, kLeaving };

  struct Visitor {
    std::vector<Tensor*> tensors;
    at::Device device;
    int64_t bytes = 0;
    Place place = Place::kHost;
    bool is_late = false;
    Tensors others;  // the copies that the owner does not hold: the GPU's only while they arrive
    std::vector<Transfer> transfers;

    void swap_sides();
    void start_leaving();
  };

  void let_go(Visitor& visitor);

  std::optional<ExpandableSegments> expandable_;
  std::vector<Visitor> visitors_;
  int64_t bytes_ = 0;
  int64_t limit_ = 0;
  int64_t spare_traffic_ = 0;
};

}  // namespace inphase
