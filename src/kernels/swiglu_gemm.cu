// A patch has 128 columns of the gate, and beside them the matching 128 of the up projection.

#include "kernels/fused_gemm.cuh"

namespace inphase::kernels {
namespace gating {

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

}  // namespace gating

void swiglu_gemm(const Factors& op, Output gate_up, Output result, cudaStream_t stream) {
  gating::Gate gate = {.width = op.outputs / 2, .keeps_gate_up = gate_up.data != nullptr};
  gate.result = make_result_map(result, op.rows, gate.width);
  if (gate.keeps_gate_up) {
    gate.gate_up = make_result_map(gate_up, op.rows, op.outputs);
  }
  multiply_fused(op, gate.width / kGatedColumns, gate, stream);
}

}  // namespace inphase::kernels
