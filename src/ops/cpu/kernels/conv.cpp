#include "ops/cpu/kernels/simd.h"

namespace inphase::ops::cpu {
namespace {

/// One row of a segment, and the rows before it that the conv reads.
struct Window {
  const Conv& conv;
  int64_t segment;
  int64_t row;

  /// The input row for a tap: from `own`, or from `past` if it precedes the segment.
  float* under(int64_t tap, View own, View past) const {
    const int64_t reach = conv.tap_count - 1;
    const int64_t source = row - reach + tap;
    const int64_t offset = source - conv.boundaries[segment];
    return offset < 0 ? past.at(segment, reach + offset) : own.at(source);
  }

  Vec input(int64_t tap, Columns at) const { return at.read(under(tap, conv.x, conv.past)); }

  Vec convolve(Columns at) const {
    Vec sum = {};
    for (int64_t tap = 0; tap < conv.tap_count; ++tap) {
      sum = multiply_add(input(tap, at), at.read(conv.taps.at(tap)), sum);
    }
    return sum;
  }
};

/// Calls `body(window, columns)` for each row of this thread's tasks, in order.
template <typename Body>
void for_windows(Tasks& tasks, const Conv& conv, const Body& body) {
  const int64_t across = parts_of(conv.columns, Conv::kTaskColumns);
  for (int64_t task = 0; tasks.take(task);) {
    const int64_t segment = task / across;
    const int64_t first = task % across * Conv::kTaskColumns;
    const int64_t end = least(first + Conv::kTaskColumns, conv.columns);
    for (int64_t row = conv.boundaries[segment]; row < conv.boundaries[segment + 1]; ++row) {
      const Window window = {conv, segment, row};
      for_columns(first, end, [&](Columns at) { body(window, at); });
    }
  }
}

}  // namespace

template <Isa>
void Conv::run(Tasks& tasks) const {
  for_windows(tasks, *this, [&](const Window& window, Columns at) {
    const Vec sum = window.convolve(at);
    at.write(out.at(window.row), sum * sigmoid(sum));
  });
}

template <Isa>
void ConvBackward::run(Tasks& tasks) const {
  for_windows(tasks, forward, [&](const Window& window, Columns at) {
    const Vec sum = window.convolve(at);
    const Vec d_sum = at.read(d_out.at(window.row)) * silu_derivative(sum, sigmoid(sum));
    at.write(d_x.at(window.row), Vec{});
    for (int64_t tap = 0; tap < forward.tap_count; ++tap) {
      at.add(window.under(tap, d_x, d_past), d_sum * at.read(forward.taps.at(tap)));
      at.add(d_taps.at(window.segment, tap), d_sum * window.input(tap, at));
    }
  });
}

template void Conv::run<kIsa>(Tasks&) const;
template void ConvBackward::run<kIsa>(Tasks&) const;

}  // namespace inphase::ops::cpu
