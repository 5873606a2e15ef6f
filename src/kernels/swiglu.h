#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

struct SwiGlu {
  Input gate_up;  // [rows, 2 * width]
  int64_t rows;
  int width;  // a multiple of 8
};

void swiglu_forward(const SwiGlu& op, Output y, cudaStream_t stream);
void swiglu_backward(const SwiGlu& op, Input d_y, Output d_gate_up, cudaStream_t stream);

}  // namespace inphase::kernels
