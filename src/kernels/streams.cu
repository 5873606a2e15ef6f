#include "kernels/common.cuh"
#include "kernels/streams.h"

// A block takes a row, and each thread the same 8 columns of every stream.
namespace inphase::kernels {
namespace {

__device__ float update_weight(const Streams& op, const Bf16* logits, int stream) {
  return 2.0F * sigmoid(__bfloat162float(logits[stream]) / op.count);
}

__global__ void __launch_bounds__(1024)
    mix_forward_kernel(Streams op, Input x, Input logits, Output mixed) {
  const int row = block_from_the_end();
  wait_for_earlier_kernels();
  if (static_cast<int>(threadIdx.x) * 8 >= op.width) {
    return;
  }
  Floats<8> mean = {};
#pragma unroll 4
  for (int stream = 0; stream < op.count; ++stream) {
    const int column = stream * op.width + threadIdx.x * 8;
    const Floats<8> values = load(x.row(row) + column);
    const Floats<8> gates = load(logits.row(row) + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      mean[i] += sigmoid(gates[i]) * values[i] * (1.0F / op.count);
    }
  }
  store(mixed.row(row) + threadIdx.x * 8, mean);
}

__global__ void __launch_bounds__(1024)
    mix_backward_kernel(Streams op, Input x, Input logits, Input d_mixed, Output d_x,
                        Output d_logits) {
  const int row = block_from_the_end();
  wait_for_earlier_kernels();
  if (static_cast<int>(threadIdx.x) * 8 >= op.width) {
    return;
  }
  const Floats<8> grad = load(d_mixed.row(row) + threadIdx.x * 8);
#pragma unroll 2
  for (int stream = 0; stream < op.count; ++stream) {
    const int column = stream * op.width + threadIdx.x * 8;
    Floats<8> values = load(x.row(row) + column);
    Floats<8> gates = load(logits.row(row) + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float weight = sigmoid(gates[i]);
      const float d_value = grad[i] * weight * (1.0F / op.count);
      gates[i] = d_value * values[i] * (1.0F - weight);
      values[i] = d_value;
    }
    store(d_x.row(row) + column, values);
    store(d_logits.row(row) + column, gates);
  }
}

__global__ void __launch_bounds__(1024)
    add_forward_kernel(Streams op, Input x, Input update, Input logits, Output sum) {
  const int row = block_from_the_end();
  wait_for_earlier_kernels();
  if (static_cast<int>(threadIdx.x) * 8 >= op.width) {
    return;
  }
  const Floats<8> addend = load(update.row(row) + threadIdx.x * 8);
#pragma unroll 4
  for (int stream = 0; stream < op.count; ++stream) {
    const int column = stream * op.width + threadIdx.x * 8;
    const float weight = update_weight(op, logits.row(row), stream);
    Floats<8> values = load(x.row(row) + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] += weight * addend[i];
    }
    store(sum.row(row) + column, values);
  }
}

__global__ void __launch_bounds__(1024)
    add_backward_kernel(Streams op, Input update, Input logits, Input d_sum, Output d_update,
                        float* d_logits) {
  const int64_t row = block_from_the_end();
  const int column = threadIdx.x * 8;
  const bool active = column < op.width;  // the others still take part in the sums
  wait_for_earlier_kernels();
  const Floats<8> addend = active ? load(update.row(row) + column) : Floats<8>{};
  Floats<8> d_addend = {};
  for (int stream = 0; stream < op.count; ++stream) {
    const Floats<8> grad = active ? load(d_sum.row(row) + stream * op.width + column) : Floats<8>{};
    const float weight = update_weight(op, logits.row(row), stream);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      d_addend[i] += weight * grad[i];
    }
    const float d_weight = block_reduce(dot(grad, addend));
    if (threadIdx.x == 0) {
      d_logits[row * op.count + stream] = d_weight * weight * (1.0F - weight / 2) / op.count;
    }
  }
  if (active) {
    store(d_update.row(row) + column, d_addend);
  }
}

Grid grid_of(const Streams& op) {
  return {dim3(op.rows), dim3(blocks_for(op.width, 8 * kWarp) * kWarp)};
}

}  // namespace

void mix_streams_forward(Streams op, Input x, Input logits, Output mixed, cudaStream_t stream) {
  launch(mix_forward_kernel, grid_of(op), stream, op, x, logits, mixed);
}

void mix_streams_backward(Streams op, Input x, Input logits, Input d_mixed, Output d_x,
                          Output d_logits, cudaStream_t stream) {
  launch(mix_backward_kernel, grid_of(op), stream, op, x, logits, d_mixed, d_x, d_logits);
}

void add_to_streams_forward(Streams op, Input x, Input update, Input logits, Output sum,
                            cudaStream_t stream) {
  launch(add_forward_kernel, grid_of(op), stream, op, x, update, logits, sum);
}

void add_to_streams_backward(Streams op, Input update, Input logits, Input d_sum, Output d_update,
                             float* d_logits, cudaStream_t stream) {
  launch(add_backward_kernel, grid_of(op), stream, op, update, logits, d_sum, d_update, d_logits);
}

}  // namespace inphase::kernels
