#include "kernels/fused_gemm.cuh"

namespace inphase::kernels {
namespace gating {

/// A patch has 128 columns of the gate, and beside them the matching 128 of the up projection.
struct Gate {
  CUtensorMap gate_up;
  CUtensorMap result;
  int width;
  bool keeps_gate_up;

  struct Start {};

  __device__ static bool is_wanted() { return true; }
  __device__ int weight_row(int column, int half) const {
    return half * width + column * kGatedColumns;
  }
  __device__ static Start start(int /*row*/) { return {}; }

  template <typename Writer>
  __device__ void operator()(const Strip& sums, Start /*start*/, int row, int column,
                             Writer& writer) const {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const int first = column * kGatedColumns + tile * kTile;
      const Operand gate = to_operand(sums.tiles[tile]);
      const Operand up = to_operand(sums.tiles[tile + 2]);
      if (keeps_gate_up) {
        writer.store(gate_up, row, first, gate);
        writer.store(gate_up, row, width + first, up);
      }
      writer.store(result, row, first, make_operand([&](int i) { return up[i] * silu(gate[i]); }));
    }
  }
};

/// Turns the gradient of the SwiGLU's result into those of its two inputs.
struct GateGradient {
  static constexpr bool kGoesBack = true;

  CUtensorMap inputs[2];  // the gate, and the up projection
  CUtensorMap gradients[2];

  __device__ static bool is_wanted() { return true; }
  __device__ static int weight_row(int column, int half) {
    return column * kStripColumns + half * kStripColumns / 2;
  }
  __device__ static Gate::Start start(int /*row*/) { return {}; }
  __device__ const CUtensorMap& input(int which) const { return inputs[which]; }

  template <typename Writer>
  __device__ void operator()(const Tile& sums, const Operand& gate, const Operand& up, int row,
                             int column, Writer& writer) const {
    Tile open;
    assign(open, [&](int i) { return sigmoid(gate[i]); });
    writer.store(gradients[1], row, column,
                 make_operand([&](int i) { return sums[i] * open[i] * gate[i]; }));
    writer.store(gradients[0], row, column, make_operand([&](int i) {
                   return sums[i] * open[i] * up[i] * (1.0F + gate[i] * (1.0F - open[i]));
                 }));
  }
};

}  // namespace gating

void swiglu_gemm(const Factors& op, Output gate_up, Output result, cudaStream_t stream) {
  gating::Gate gate = {.width = op.outputs / 2, .keeps_gate_up = gate_up.data != nullptr};
  gate.result = make_result_map(result, op.rows, gate.width);
  if (gate.keeps_gate_up) {
    gate.gate_up = make_result_map(gate_up, op.rows, op.outputs);
  }
  multiply_fused(op, gate.width / kGatedColumns, gate, stream);
}

void swiglu_backward_gemm(const Factors& op, Input gate_up, Output d_gate_up, cudaStream_t stream) {
  gating::GateGradient epilogue;
  for (int which = 0; which < 2; ++which) {
    const int64_t first = int64_t{which} * op.outputs;
    epilogue.inputs[which] =
        make_panel_map({gate_up.data + first, gate_up.stride}, op.rows, op.outputs);
    epilogue.gradients[which] =
        make_result_map({d_gate_up.data + first, d_gate_up.stride}, op.rows, op.outputs);
  }
  multiply_fused(op, blocks_for(op.outputs, kStripColumns), epilogue, stream);
}

}  // namespace inphase::kernels
