// RMSNorm, gating, RoPE and AdamW.

#include "ops/cpu/kernels/simd.h"

namespace inphase::ops::cpu {
namespace {

/// Calls `body(row, head)` for each row and head of this thread's tasks.
template <typename Body>
void for_heads(Tasks& tasks, RowShape shape, const Body& body) {
  for (int64_t task = 0; tasks.take(task);) {
    const int64_t end = least((task + 1) * RowShape::kTaskRows, shape.rows);
    for (int64_t row = task * RowShape::kTaskRows; row < end; ++row) {
      for (int64_t head = 0; head < shape.heads; ++head) {
        body(row, head);
      }
    }
  }
}

float inverse_rms(const float* x, int64_t width, float eps) {
  return 1 / __builtin_sqrtf(dot(x, x, width) / static_cast<float>(width) + eps);
}

}  // namespace

template <Isa>
void RmsNorm::run(Tasks& tasks) const {
  for_heads(tasks, shape, [&](int64_t row, int64_t head) {
    const float* from = x.at(row, head);
    float* to = out.at(row, head);
    const float scale = inverse_rms(from, shape.width, eps);
    for_columns(0, shape.width, [&](Columns at) {
      at.write(to, at.read(from) * scale * (at.read(weight) + weight_offset));
    });
  });
}

template <Isa>
void RmsNormBackward::run(Tasks& tasks) const {
  const int64_t width = forward.shape.width;
  for_heads(tasks, forward.shape, [&](int64_t row, int64_t head) {
    const float* x = forward.x.at(row, head);
    const float* pull = d_out.at(row, head);
    float* to = d_x.at(row, head);
    float* weight_sums = d_weight.at(row / RowShape::kTaskRows);
    const float scale = inverse_rms(x, width, forward.eps);
    const auto d_unit = [&](Columns at) {
      return at.read(pull) * (at.read(forward.weight) + forward.weight_offset);
    };

    Vec overlap = {};
    for_columns(0, width, [&](Columns at) {
      const Vec unit = at.read(x) * scale;
      overlap = multiply_add(d_unit(at), unit, overlap);
      at.add(weight_sums, at.read(pull) * unit);
    });
    const float along = sum_lanes(overlap) / static_cast<float>(width);
    for_columns(0, width, [&](Columns at) {
      at.write(to, (d_unit(at) - at.read(x) * scale * along) * scale);
    });
  });
}

template <Isa>
void Gate::run(Tasks& tasks) const {
  for_heads(tasks, shape, [&](int64_t row, int64_t head) {
    const float* gates = gate.at(row, head);
    const float* from = x.at(row, head);
    float* to = out.at(row, head);
    for_columns(0, shape.width, [&](Columns at) {
      const Vec input = at.read(gates);
      const Vec open = sigmoid(input);
      at.write(to, (activation == Activation::kSilu ? input * open : open) * at.read(from));
    });
  });
}

template <Isa>
void GateBackward::run(Tasks& tasks) const {
  const bool silu = forward.activation == Activation::kSilu;
  for_heads(tasks, forward.shape, [&](int64_t row, int64_t head) {
    for_columns(0, forward.shape.width, [&](Columns at) {
      const Vec input = at.read(forward.gate.at(row, head));
      const Vec open = sigmoid(input);
      const Vec derivative = silu ? silu_derivative(input, open) : open * (1.0F - open);
      const Vec pull = at.read(d_out.at(row, head));
      at.write(d_gate.at(row, head), pull * derivative * at.read(forward.x.at(row, head)));
      at.write(d_x.at(row, head), pull * (silu ? input * open : open));
    });
  });
}

template <Isa>
void Rotate::run(Tasks& tasks) const {
  const float direction = backwards ? -1.0F : 1.0F;
  for_heads(tasks, shape, [&](int64_t row, int64_t head) {
    const float* from = x.at(row, head);
    float* to = out.at(row, head);
    for_columns(0, pairs, [&](Columns at) {
      const Vec cos = at.read(cos_sin.at(row, 0));
      const Vec sin = at.read(cos_sin.at(row, 1)) * direction;
      const Vec first = at.read(from);
      const Vec second = at.read(from + pairs);
      at.write(to, first * cos - second * sin);
      at.write(to + pairs, second * cos + first * sin);
    });
    for_columns(2 * pairs, shape.width, [&](Columns at) { at.write(to, at.read(from)); });
  });
}

template <Isa>
void AdamW::run(Tasks& tasks) const {
  const Vec decay = splat(-step.lr * step.weight_decay);
  const Vec rate = splat(-step.lr * step.mean_correction);
  for (int64_t task = 0; tasks.take(task);) {
    for_columns(task * kTaskElements, least((task + 1) * kTaskElements, count), [&](Columns at) {
      const Vec clipped = at.read(grad) * step.grad_scale;
      const Vec new_mean = at.read(mean) + (clipped - at.read(mean)) * (1 - step.beta1);
      const Vec new_square = at.read(square) * step.beta2 + clipped * clipped * (1 - step.beta2);
      const Vec spread = square_root(new_square * step.square_correction) + step.eps;
      const Vec weight = at.read(weights);
      at.write(mean, new_mean);
      at.write(square, new_square);
      at.write(weights, weight + multiply_add(rate, new_mean / spread, decay * weight));
    });
  }
}

template void RmsNorm::run<kIsa>(Tasks&) const;
template void RmsNormBackward::run<kIsa>(Tasks&) const;
template void Gate::run<kIsa>(Tasks&) const;
template void GateBackward::run<kIsa>(Tasks&) const;
template void Rotate::run<kIsa>(Tasks&) const;
template void AdamW::run<kIsa>(Tasks&) const;

}  // namespace inphase::ops::cpu
