#pragma once

#include "checkpoint/run_state.h"
#include "layers/parameter.h"

namespace inphase {

struct OptimizerOptions {
  enum class Kind { kAdamW, kSgd };

  Kind kind = Kind::kAdamW;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;  // spares norms, biases and the other vectors
  double clip_grad = 0;     // the greatest norm of the whole gradient; 0 is off
  at::ScalarType moment_dtype = at::kFloat;
  uint64_t seed = 0;
  bool on_host = false;  // where a GPU's moments live
};

struct UpdateReport {
  double grad_norm;  // before clipping
  bool applied;      // false if the gradient was not finite; then nothing changed
};

/// Each rank keeps the state of the rows that it owns, and updates those.
class Optimizer {
 public:
  Optimizer(Parameters& parameters, const OptimizerOptions& options);

  /// Updates the weights from their gradients, and releases those.
  UpdateReport update(double lr);

  /// Releases the gradients without using them.
  void discard_gradients();

  /// The moments, for a checkpoint to read or fill.
  std::vector<SavedTensor> state() const;

  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

 private:
  struct Entry {
    Parameter* parameter;
    ops::Moments moments;
  };

  double gradient_norm();
  void apply(const Entry& entry, double lr, double grad_scale) const;

  OptimizerOptions options_;
  const Mesh& mesh_;
  at::Device device_;
  std::vector<Entry> entries_;
  int64_t updates_ = 0;
};

/// The learning rate of each step: a linear warm-up, then constant, or a decay towards `min_lr`.
struct Schedule {
  enum class Kind { kConstant, kLinear, kCosine };

  Kind kind = Kind::kConstant;
  double lr = 1e-6;
  double min_lr = 0;
  int64_t warmup_steps = 0;

  double rate(int64_t steps_done, int64_t steps) const;
};

}  // namespace inphase
