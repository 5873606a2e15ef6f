#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/adamw_step.h"

// The CPU kernels. Each is a job that splits into tasks, and `run` is compiled once for each
// instruction set. Tasks write disjoint outputs, so results do not depend on threading.
namespace inphase::ops::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

/// A shared counter from which threads claim task indices.
class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count) {}

  /// False once all are taken.
  bool take(int64_t& task);

 private:
  int64_t count_;
  std::atomic<int64_t> next_ = 0;
};

/// Float32 [rows, heads, width] or [rows, width], with unit stride along the width.
struct View {
  float* data = nullptr;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  [[gnu::always_inline]] float* at(int64_t row, int64_t head = 0) const {
    return data + row * row_stride + head * head_stride;
  }
};

/// A GEMM operand. All fields but `transposed` describe it as it is stored.
struct Matrix {
  const void* data = nullptr;
  int64_t stride = 0;
  bool bfloat16 = false;
  bool transposed = false;
  const int64_t* row_index = nullptr;  // if set, row i is stored at row_index[i]
  int64_t first_row = 0;
  int64_t first_column = 0;
};

/// out [rows, columns] = a [rows, depth] * b [depth, columns] + addend, which may be `out` or null.
struct Matmul {
  Matrix a;
  Matrix b;
  View out;
  View addend;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

/// A task is a block of the result.
struct Gemm {
  Matmul product;
  int64_t task_rows;
  int64_t task_columns;

  template <Isa>
  void run(Tasks& tasks) const;
};

/// The extent of a row-wise job, whose tasks are runs of kTaskRows rows.
struct RowShape {
  static constexpr int64_t kTaskRows = 16;

  int64_t rows;
  int64_t heads;
  int64_t width;
};

struct RmsNorm {
  RowShape shape;
  View x;
  const float* weight;
  float weight_offset;
  float eps;
  View out;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct RmsNormBackward {
  RmsNorm forward;
  View d_out;
  View d_x;
  View d_weight;  // [tasks, width], all zero at first

  template <Isa>
  void run(Tasks& tasks) const;
};

enum class Activation { kSilu, kSigmoid };

/// out = activation(gate) * x.
struct Gate {
  RowShape shape;
  Activation activation;
  View gate;
  View x;
  View out;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct GateBackward {
  Gate forward;
  View d_out;
  View d_gate;
  View d_x;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct Rotate {
  RowShape shape;
  int64_t pairs;
  View x;
  View cos_sin;  // [rows, 2, pairs]: the cosines, then the sines
  bool backwards;
  View out;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct AdamW {
  static constexpr int64_t kTaskElements = 16384;

  kernels::AdamWStep step;
  int64_t count;
  const float* grad;
  float* weights;
  float* mean;
  float* square;

  template <Isa>
  void run(Tasks& tasks) const;
};

/// SiLU of a causal depthwise conv. A task is some columns of one segment.
struct Conv {
  static constexpr int64_t kTaskColumns = 1024;

  const int32_t* boundaries;
  int64_t columns;
  int64_t tap_count;
  View x;
  View past;  // [segments, taps - 1, columns]
  View taps;  // [taps, columns]
  View out;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct ConvBackward {
  Conv forward;
  View d_out;
  View d_x;
  View d_past;  // all zero at first
  View d_taps;  // [segments, taps, columns], all zero at first

  template <Isa>
  void run(Tasks& tasks) const;
};

/// The gated delta rule, token by token. A task is one value head of one segment.
struct DeltaRule {
  const int32_t* boundaries;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_width;
  int64_t value_width;
  View q;
  View k;
  View v;
  View g;
  View beta;
  View initial_states;   // [segments, value heads, value width * key width]; null means zero
  View final_states;     // may be null, or the initial ones
  const int32_t* slots;  // if set, where each segment's states are
  View out;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct DeltaRuleBackward {
  DeltaRule forward;
  View d_out;
  View d_final_states;  // null means zero
  View d_q;             // both [rows, value heads, key width]
  View d_k;
  View d_v;
  View d_g;
  View d_beta;
  View d_initial_states;  // may be null

  template <Isa>
  void run(Tasks& tasks) const;
};

/// Consecutive queries of one segment.
struct QueryBlock {
  int64_t first_row;
  int64_t rows;
  int64_t first_key;  // that any of them sees
  int64_t past;       // the number of keys from there to the first query's position
};

/// Causal attention. A task is one key head of one block.
struct Attention {
  const QueryBlock* blocks;
  int64_t key_heads;
  int64_t group;  // query heads for each key head
  int64_t width;
  float scale;
  int64_t window;      // 0 for none
  const float* sinks;  // one for each query head, or null
  View q;
  Matrix keys;  // both [keys, key heads * width]
  Matrix values;
  View out;

  template <Isa>
  void run(Tasks& tasks) const;
};

/// A task is one key head of one segment.
struct AttentionBackward {
  Attention forward;
  const int64_t* first_blocks;  // [segments + 1]
  View d_out;
  View d_q;
  View d_keys;  // both [keys, key heads, width], all zero at first
  View d_values;
  View d_sinks;  // [rows, query heads, 1], if there are sinks

  template <Isa>
  void run(Tasks& tasks) const;
};

/// Common to the jobs on logits, whose tasks are rows.
struct Logits {
  View values;
  int64_t vocabulary;
  float inverse_temperature;
  float* cutoffs;  // the least logit that each row keeps; null keeps all
};

struct FindCutoffs {
  Logits logits;
  int64_t top_k;
  float top_p;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct PickTokens {
  Logits logits;
  const float* uniforms;  // null takes the likeliest token
  int32_t* tokens;

  template <Isa>
  void run(Tasks& tasks) const;
};

struct ScoreTokens {
  Logits logits;
  const int32_t* targets;
  float* logprobs;
  float* entropy;
  float* log_sum_kept;
  float* log_sum_all;

  template <Isa>
  void run(Tasks& tasks) const;
};

/// Overwrites the logits with their gradient.
struct ScoreTokensBackward {
  ScoreTokens forward;
  const float* d_logprobs;
  const float* d_entropy;  // may be null

  template <Isa>
  void run(Tasks& tasks) const;
};

}  // namespace inphase::ops::cpu
