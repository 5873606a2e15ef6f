#pragma once

#include <deque>
#include <optional>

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
  DivergenceCheck(Model& model, float temperature) : model_(model), temperature_(temperature) {}

  /// With a step's examples, before its updates. The first call measures the starting point.
  void begin_step(std::span<const Example> examples);
  void end_step();

  /// Whether only wrecked weights or a bad batch give this mean negative log-probability.
  bool is_excessive(double loss) const;

  /// What is wrong with the weights as they are now, if anything. It takes a small forward pass.
  std::optional<std::string> find_fault() const;

 private:
  double loss_on(const std::vector<Example>& probe) const;
  double largest_weight() const;

  Model& model_;
  float temperature_;
  std::optional<double> first_loss_;
  double first_largest_weight_ = 0;
  std::vector<Example> next_probe_;
  std::deque<std::vector<Example>> probes_;  // the newest first
};

}  // namespace inphase
