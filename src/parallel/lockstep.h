#pragma once

#include <limits>

#include "parallel/rank_group.h"

namespace inphase {

/// Keeps the samplers of an EP group in step. Each has its own schedule, but every forward pass
/// needs them all. So their hosts agree on either one prefill, or a window of several decode steps
/// with a fixed number of rows. Within a window no host waits for another.
class Lockstep {
 public:
  static constexpr int64_t kWindowSteps = 8;

  // What a rank asks for, if not a number of rows to decode.
  static constexpr int64_t kNothing = 0;
  static constexpr int64_t kPrefill = std::numeric_limits<int64_t>::max();

  /// Returns when the group's next pass is one that this rank has asked for, or for `kNothing` when
  /// no rank wants another. Until then it calls `serve` for each pass of the others.
  void await(const RankGroup& ep, int64_t wanted, const std::function<void()>& serve) {
    while (ep.size() > 1) {
      if (passes_left_ == 0) {
        agreed_ = -ep.least(-wanted);
        if (agreed_ == kNothing) {
          return;
        }
        passes_left_ = agreed_ == kPrefill ? 1 : kWindowSteps;
      }
      --passes_left_;
      if (agreed_ == kPrefill ? wanted == kPrefill : wanted != kNothing && wanted <= agreed_) {
        return;
      }
      serve();
    }
  }

  /// The rows to which every rank pads what it sends in this pass, or 0 outside a window.
  int64_t decode_rows() const { return agreed_ == kPrefill ? 0 : agreed_; }

  /// Whether a prefill would first have to sit out some decode steps.
  bool is_within_window() const { return passes_left_ > 0; }

 private:
  int64_t agreed_ = kNothing;
  int64_t passes_left_ = 0;
};

}  // namespace inphase
