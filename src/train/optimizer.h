#pragma once

#include "checkpoint/run_state.h"
#include "train/muon.h"
#include "train/offloading.h"

namespace inphase {

struct OptimizerOptions {
  enum class Kind { kAdamW, kSgd, kMuon };

  Kind kind{};
  double beta1{};
  double beta2{};
  double eps{};
  double weight_decay{};  // not applied to norms, biases and other vectors
  double clip_grad{};     // the greatest norm of the whole gradient; 0 is off
  at::ScalarType moment_dtype = at::kFloat;
  uint64_t seed{};
  HostShares on_host;
  bool fetches_ahead = false;  // see VisitingState; only if no other model trains on the GPU
  MuonOptions muon;

  /// What clipping multiplies a gradient of this norm by.
  double clipping_scale(double norm) const {
    return clip_grad > 0 ? std::min(1.0, clip_grad / (norm + 1e-6)) : 1.0;
  }
};

/// The numbers of AdamW's update number `update`, counted from 1.
kernels::AdamWStep adamw_step(const OptimizerOptions& options, double lr, int64_t update,
                              double grad_scale);

struct UpdateReport {
  double grad_norm;  // before clipping
  bool applied;      // false if the gradient was not finite; then nothing changed
};

/// A sharded optimizer, as in ZeRO: each rank holds state for its own rows, and updates them.
class Optimizer {
 public:
  Optimizer(Parameters& parameters, const OptimizerOptions& options, MatrixCount matrices_in = {});

  /// Updates the weights from their gradients, and releases those.
  UpdateReport update(double lr);

  /// Releases the gradients without using them.
  void discard_gradients();

  /// The moments, for a checkpoint to read or fill.
  std::vector<SavedTensor> state() const;

  /// Takes AdamW's betas, epsilon, decay and clipping from `options`, for the next updates.
  void set_adamw(const OptimizerOptions& options);

  /// Forgets the moments and the count of updates.
  void reset();

  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

 private:
  struct Entry {
    Parameter* parameter;
    ops::Moments moments;  // Muon has only the mean
    bool by_muon = false;
    std::optional<size_t> visitor;
  };

  double gradient_norm();
  void add_visitor(Entry& entry);
  void apply(const Entry& entry, double lr, double grad_scale, StreamedAdamW& streamed) const;

  OptimizerOptions options_;
  const Mesh& mesh_;
  at::Device device_;
  VisitingState& visiting_;
  std::deque<Entry> entries_;
  Muon muon_;
  int64_t updates_ = 0;
};

/// The learning rate of each step: a linear warm-up, then constant, or a decay towards `min_lr`.
struct Schedule {
  enum class Kind { kConstant, kLinear, kCosine };

  Kind kind{};
  double lr{};
  double min_lr{};
  int64_t warmup_steps{};
  std::optional<int64_t> decay_steps;  // where the decay ends, if not with the run

  double rate(int64_t steps_done, int64_t steps) const;
};

}  // namespace inphase
