#pragma once

#include "layers/parameter.h"

// FSDP's all-gathers of weights. They are collective, and do nothing in other layouts.
namespace inphase {

/// An all-gather of a unit's weights that has been started, and runs beside whatever comes next.
/// The dense weights travel in one flat buffer, and those of experts in another.
class Prefetch {
 public:
  Prefetch() = default;
  explicit Prefetch(const Unit& unit);

  /// The memory that its buffers take.
  int64_t bytes() const;

 private:
  friend class Gathered;

  struct Bucket {
    Unit parameters;
    Tensor by_owner;  // [replicas, the elements that each owns]
    Pending pending;
  };

  void start(Unit parameters);

  std::vector<Bucket> buckets_;
};

/// Holds a unit's whole weights, and frees them on destruction.
class Gathered {
 public:
  /// Gathers each parameter by itself, which takes no buffer beside the weights. It also waits for
  /// weights that are on their way from the host.
  explicit Gathered(const Unit& unit);

  /// Waits for `prefetch`, and then starts it anew for the unit `next`, which may be null.
  Gathered(Prefetch& prefetch, const Unit* next);

  Gathered(const Gathered&) = delete;
  Gathered& operator=(const Gathered&) = delete;
  ~Gathered();

 private:
  void hold(Parameter* parameter, const Tensor& padded);

  Unit gathered_;
};

}  // namespace inphase
