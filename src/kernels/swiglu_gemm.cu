#include "kernels/fused_gemm.cuh"

namespace inphase::kernels {
namespace gating {

/// A patch has 128 columns of the gate, and beside them the matching 128 of the up projection.
struct Gate {
  static constexpr Major kWeightMajor = Major::kOuter;
  struct State {};

  CUtensorMap gate_up;
  CUtensorMap result;
  int width;
  bool keeps_gate_up;

  __device__ static bool is_wanted() { return true; }
  __device__ int weight_row(int column, int half) const {
    return half * width + column * kGatedColumns;
  }

  __device__ static void prepare(int /*part*/, const RoundedStrip& /*strip*/, State& /*state*/,
                                 Staging& /*staging*/) {}

  /// For each 64 columns, one part stores the SwiGLU's two inputs, and the next its result.
  __device__ void finish(int part, const RoundedStrip& strip, State& /*state*/,
                         Staging& staging) const {
    const int first = strip.column * kGatedColumns + part / 2 * kTile;
    const Operand& gate = strip.tiles[part / 2];
    const Operand& up = strip.tiles[part / 2 + 2];
    Staging::reclaim();
    if (part % 2 == 1) {
      staging.store(0, result, strip.row, first,
                    make_operand([&](int i) { return up[i] * silu(gate[i]); }));
    } else if (keeps_gate_up) {
      staging.store(0, gate_up, strip.row, first, gate);
      staging.store(1, gate_up, strip.row, width + first, up);
    }
  }
};

/// Turns the gradient of the SwiGLU's result into those of its two inputs. A part fetches a tile of
/// each input, and overwrites it with its gradient.
struct GateGradient {
  static constexpr Major kWeightMajor = Major::kInner;
  struct State {};

  CUtensorMap inputs[2];  // the gate, and the up projection
  CUtensorMap gradients[2];

  __device__ static bool is_wanted() { return true; }
  __device__ static int weight_row(int column, int half) {
    return column * kStripColumns + half * kStripColumns / 2;
  }

  __device__ void prepare(int part, const RoundedStrip& strip, State& /*state*/,
                          Staging& staging) const {
    Staging::reclaim();
    staging.fetch(inputs, strip.row, strip.column * kStripColumns + part * kTile);
  }

  __device__ void finish(int part, const RoundedStrip& strip, State& /*state*/,
                         Staging& staging) const {
    staging.await_fetch(part);
#pragma unroll
    for (int slice = 0; slice < Staging::kSlices; ++slice) {
      uint32_t gate[4];
      uint32_t up[4];
      staging.read(0, slice, gate);
      staging.read(1, slice, up);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t d_result = strip.tiles[part].pairs[4 * slice + i];
        const Gradients low = of_one(low_of(d_result), low_of(gate[i]), low_of(up[i]));
        const Gradients high = of_one(high_of(d_result), high_of(gate[i]), high_of(up[i]));
        gate[i] = pack_pair(low.gate, high.gate);
        up[i] = pack_pair(low.up, high.up);
      }
      staging.write(0, slice, gate);
      staging.write(1, slice, up);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      staging.send(which, gradients[which], strip.row, strip.column * kStripColumns + part * kTile);
    }
  }

  struct Gradients {
    float gate;
    float up;
  };

  __device__ static Gradients of_one(float d_result, float gate, float up) {
    const float open = sigmoid(gate);
    return {d_result * open * up * (1.0F + gate * (1.0F - open)), d_result * open * gate};
  }
};

}  // namespace gating

void swiglu_gemm(const Factors& op, Output gate_up, Output result, cudaStream_t stream) {
  gating::Gate gate = {.width = op.outputs / 2, .keeps_gate_up = gate_up.data != nullptr};
  gate.result = make_staging_map(result, op.rows, gate.width);
  if (gate.keeps_gate_up) {
    gate.gate_up = make_staging_map(gate_up, op.rows, op.outputs);
  }
  multiply_fused(op, gate.width / kGatedColumns, gate, stream);
}

void swiglu_backward_gemm(const Factors& op, Input gate_up, Output d_gate_up, cudaStream_t stream) {
  gating::GateGradient epilogue;
  for (int which = 0; which < 2; ++which) {
    const int64_t first = int64_t{which} * op.outputs;
    epilogue.inputs[which] =
        make_staging_map(Input{gate_up.data + first, gate_up.stride}, op.rows, op.outputs);
    epilogue.gradients[which] =
        make_staging_map(Output{d_gate_up.data + first, d_gate_up.stride}, op.rows, op.outputs);
  }
  multiply_fused(op, blocks_for(op.outputs, kStripColumns), epilogue, stream);
}

}  // namespace inphase::kernels
