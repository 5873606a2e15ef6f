#pragma once

#include "kernels/chunk.h"
#include "kernels/types.h"

// The chunked gated delta rule for heads of width 128. docs/kernels.md derives the four kernels.
// States are float32 [segments, value heads, value width, key width].
namespace inphase::kernels {

inline constexpr int kDeltaWidth = 128;

inline constexpr int64_t kPanelBytes = 8192;

// Bytes of scratch memory for each chunk and value head.
inline constexpr int64_t kDeltaPlanBytes =
    3 * kPanelBytes + int64_t{7} * kChunkRows * sizeof(float);
inline constexpr int64_t kDeltaStateBytes = 4 * kPanelBytes;
inline constexpr int64_t kDeltaWrittenBytes = 2 * kPanelBytes;

struct DeltaRule {
  Input q;  // [rows, key heads * 128]
  Input k;
  int rows;
  int key_heads;
  int value_heads;
  float scale;
  bool normalize;

  const Chunk* chunks;
  const int32_t* boundaries;    // [segments + 1]
  const int32_t* first_chunks;  // [segments + 1]
  int chunk_count;
  int segment_count;

  // Scratch that the forward pass fills and the backward pass reads. Without a backward pass, only
  // the plans are needed and the others are null.
  void* plans;
  void* states;
  void* written;
};

struct DeltaRuleForward {
  Input v;                     // [rows, value heads * 128]
  const float* g;              // [rows, value heads]
  const float* beta;           // [rows, value heads]
  const float* initial_state;  // null for zeros
  const int64_t* parents;      // which of those states each segment takes; null for its own
  Output output;
  float* final_state;     // may be null
  bool leave_chunk_open;  // the final state is the one after the last whole chunk
};

void delta_rule_forward(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream);

struct DeltaRuleBackward {
  Input d_output;
  const float* d_final_state;  // null for zeros
  void* d_states;              // scratch, as large as `states`
  Output d_q;
  Output d_k;
  Output d_v;
  float* d_g;
  float* d_beta;
  float* d_initial_state;  // may be null
};

void delta_rule_backward(const DeltaRule& op, const DeltaRuleBackward& pass, cudaStream_t stream);

}  // namespace inphase::kernels
