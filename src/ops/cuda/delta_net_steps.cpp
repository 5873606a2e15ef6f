#include "ops/cuda/delta_net_steps.h"

#include "core/autograd.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {

DeltaNetSteps::DeltaNetSteps(const Tensor& projected, DeltaNetWeights weights,
                             const DeltaNetShape& shape, const Batch& batch)
    : projected_(projected.detach()),
      weights_(std::move(weights)),
      shape_(shape),
      rows_(projected.size(0)),
      chunks_(batch.segments.chunks),
      history_rows_(batch.history_rows) {}

Tensor DeltaNetSteps::activations(int64_t columns) const {
  return empty(projected_, {rows_, columns});
}

Tensor DeltaNetSteps::floats(at::IntArrayRef shape) const {
  return empty(projected_, shape, at::kFloat);
}

Tensor DeltaNetSteps::per_head() const {
  return floats({rows_, shape_.value_heads});
}

kernels::CausalConv DeltaNetSteps::describe_conv(const Tensor& history) const {
  return {
      .x = input(projected_),
      .weight = pointer(weights_.conv),
      .columns = narrow_int(shape_.conv_columns()),
      .chunks = reinterpret_cast<const kernels::Chunk*>(pointer<int32_t>(chunks_)),
      .chunk_count = narrow_int(chunks_.size(0)),
      .history_rows = pointer<int64_t>(history_rows_.indices()),
      .history = input(history),
  };
}

Tensor DeltaNetSteps::convolve(const Tensor& history) const {
  Tensor qkv = activations(shape_.conv_columns());
  kernels::causal_conv_forward(describe_conv(history), output(qkv), stream());
  return qkv;
}

Tensor DeltaNetSteps::convolve_back(const Tensor& history, const Tensor& d_qkv,
                                    const Tensor& d_projected, const Tensor& d_history) const {
  const int64_t columns = shape_.conv_columns();
  const Tensor d_weight = floats({chunks_.size(0), columns, 1, shape_.conv_width});
  const Tensor d_rows = history_rows_.defined()
                            ? empty(projected_, {history_rows_.indices().numel(), columns})
                            : Tensor();
  kernels::causal_conv_backward(describe_conv(history), input(d_qkv),
                                {output(d_projected), output(d_rows), pointer(d_weight)}, stream());
  if (d_rows.defined()) {
    cuda::add_rows(d_history.narrow(1, 0, columns), history_rows_, d_rows);
  }
  return sum_parts(d_weight);
}

kernels::DeltaGates DeltaNetSteps::describe_gates() const {
  const Tensor b_and_a = gate_columns(projected_);
  return {input(b_and_a), pointer(weights_.a_log),        pointer(weights_.dt_bias),
          rows_,          narrow_int(shape_.value_heads), narrow_int(b_and_a.size(1))};
}

std::pair<Tensor, Tensor> DeltaNetSteps::gates() const {
  const Tensor g = per_head();
  const Tensor beta = per_head();
  kernels::delta_gates_forward(describe_gates(), pointer(g), pointer(beta), stream());
  return {g, beta};
}

Tensor DeltaNetSteps::gates_back(const Tensor& d_g, const Tensor& d_beta,
                                 const Tensor& d_projected) const {
  const int parts = partial_sums(rows_, 24);
  const Tensor d_weights = floats({parts, 2, shape_.value_heads});
  kernels::delta_gates_backward(describe_gates(), pointer(d_g), pointer(d_beta),
                                output(gate_columns(d_projected)), pointer(d_weights), parts,
                                stream());
  return sum_parts(d_weights);
}

kernels::GatedNorm DeltaNetSteps::describe_norm(const Tensor& mixed) const {
  return {input(mixed),
          input(z_columns(projected_)),
          pointer(weights_.norm),
          rows_,
          narrow_int(shape_.value_heads),
          shape_.eps,
          shape_.sigmoid_gate};
}

Tensor DeltaNetSteps::normalise(const Tensor& mixed) const {
  Tensor result = activations(shape_.value_columns());
  kernels::gated_norm_forward(describe_norm(mixed), output(result), stream());
  return result;
}

Tensor DeltaNetSteps::normalise_back(const Tensor& mixed, const Tensor& d_result,
                                     const Tensor& d_mixed, const Tensor& d_projected) const {
  const int parts = partial_sums(rows_, 4);
  const Tensor d_weight = floats({parts, shape_.value_width});
  kernels::gated_norm_backward(describe_norm(mixed), input(d_result), output(d_mixed),
                               output(z_columns(d_projected)), pointer(d_weight), parts, stream());
  return sum_parts(d_weight);
}

Tensors conv_and_gates(const Tensor& projected, const Tensor& history,
                       const DeltaNetWeights& weights, const DeltaNetShape& shape,
                       const Batch& batch) {
  const DeltaNetSteps steps(projected, weights, shape, batch);
  const auto [g, beta] = steps.gates();
  Tensors results = {steps.convolve(history), g, beta};
  const Tensors sources = {projected, history, weights.conv, weights.a_log, weights.dt_bias};
  if (needs_backward(sources)) {
    record_backward("ConvAndGates", sources, results, [steps, history](const Tensors& grads) {
      const Tensor d_projected = at::zeros_like(steps.projected());
      const Tensor d_history = at::zeros_like(history);
      const Tensor d_conv =
          steps.convolve_back(history, with_aligned_rows(grads[0]), d_projected, d_history);
      const Tensor d_gates =
          steps.gates_back(grads[1].contiguous(), grads[2].contiguous(), d_projected);
      return Tensors{d_projected, d_history, d_conv, d_gates[0], d_gates[1]};
    });
  }
  return results;
}

Tensor gated_norm(const Tensor& mixed, const Tensor& projected, const DeltaNetWeights& weights,
                  const DeltaNetShape& shape) {
  const DeltaNetSteps steps(projected, weights, shape, {});
  Tensor result = steps.normalise(mixed);
  const Tensors sources = {mixed, projected, weights.norm};
  if (needs_backward(sources)) {
    record_backward("GatedNorm", sources, {result}, [steps, mixed](const Tensors& grads) {
      const Tensor d_mixed = steps.activations(mixed.size(1));
      const Tensor d_projected = at::zeros_like(steps.projected());
      const Tensor d_norm =
          steps.normalise_back(mixed, with_aligned_rows(grads[0]), d_mixed, d_projected);
      return Tensors{d_mixed, d_projected, d_norm};
    });
  }
  return result;
}

}  // namespace inphase::ops::cuda
