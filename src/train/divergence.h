#pragma once

#include <deque>
#include <optional>

#include "parallel/delivery.h"
#include "train/packing.h"

namespace inphase {

/// Training has wrecked the weights, or cannot update them. All ranks throw it together.
class Diverged : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Tells wrecked weights from one bad batch, by the weights' size and by their loss on a few
/// sequences of the last two steps. All ranks make the same calls.
class DivergenceCheck {
 public:
  DivergenceCheck(const Model& model, float temperature, bool supervised)
      : model_(model), temperature_(temperature), supervised_(supervised) {}

  /// Takes this replica's part of a step's `count` examples, before its updates. The first call
  /// measures the baseline loss.
  void begin_step(const Held<Example>& examples, int64_t count);
  void end_step();

  /// Whether this mean cross-entropy is far enough above the baseline to warrant `find_fault`.
  bool is_high(double loss) const;

  /// What is wrong with the weights as they are now, if anything. It takes a small forward pass.
  std::optional<std::string> find_fault();

  /// Whether `find_fault` last saw a spike, from which the run may or may not recover.
  bool is_in_spike() const { return spike_checks_ > 0; }

 private:
  bool is_excessive(double loss) const;
  std::optional<std::string> find_lasting_spike();
  double loss_on(const std::vector<Example>& probe) const;
  double largest_weight() const;

  const Model& model_;
  float temperature_;
  bool supervised_;
  int64_t spike_checks_ = 0;  // in a row
  std::vector<Example> first_probe_;
  std::optional<double> first_loss_;
  double first_largest_weight_ = 0;
  std::vector<Example> next_probe_;
  std::deque<std::vector<Example>> probes_;  // the newest first
};

}  // namespace inphase
