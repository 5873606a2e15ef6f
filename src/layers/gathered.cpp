#include "layers/gathered.h"

namespace inphase {
namespace {

const RankGroup& gatherers_of(const Parameter& parameter) {
  return parameter.spec().of_experts ? parameter.mesh().expert_weights : parameter.mesh().weights;
}

}  // namespace

Prefetch::Prefetch(const Unit& unit) {
  Unit dense;
  Unit experts;
  for (Parameter* parameter : unit) {
    if (parameter->needs_gathering()) {
      (parameter->spec().of_experts ? experts : dense).push_back(parameter);
    }
  }
  start(std::move(dense));
  start(std::move(experts));
}

void Prefetch::start(Unit parameters) {
  if (parameters.empty()) {
    return;
  }
  Tensors parts;
  for (const Parameter* parameter : parameters) {
    parts.push_back(parameter->owned().value.flatten());
  }
  const Tensor own = at::cat(parts);
  const RankGroup group = gatherers_of(*parameters.front()).named("weights");
  const Tensor all = at::empty({group.size() * own.size(0)}, own.options());
  buckets_.push_back(
      {std::move(parameters), all.view({group.size(), -1}), group.start_all_gather(all, own)});
}

int64_t Prefetch::bytes() const {
  int64_t bytes = 0;
  for (const Bucket& bucket : buckets_) {
    bytes += static_cast<int64_t>(bucket.by_owner.nbytes());
  }
  return bytes;
}

Gathered::Gathered(const Unit& unit) {
  for (Parameter* parameter : unit) {
    parameter->await_value();
    if (parameter->needs_gathering()) {
      const RankGroup group = gatherers_of(*parameter).named("weights");
      hold(parameter, group.all_gather(parameter->owned().value));
    }
  }
}

// With delegation, the destructor also runs if this body throws.
Gathered::Gathered(Prefetch& prefetch, const Unit* next) : Gathered(Unit()) {
  for (const auto& [parameters, by_owner, pending] : std::exchange(prefetch.buckets_, {})) {
    pending();
    int64_t first = 0;
    for (Parameter* parameter : parameters) {
      const Tensor& owned = parameter->owned().value;
      const Tensor rows = by_owner.narrow(1, first, owned.numel()).contiguous();
      hold(parameter, rows.view({-1, owned.size(1)}));
      first += owned.numel();
    }
  }
  if (next != nullptr) {
    prefetch = Prefetch(*next);
  }
}

void Gathered::hold(Parameter* parameter, const Tensor& padded) {
  gathered_.push_back(parameter);
  parameter->hold(padded);
}

Gathered::~Gathered() {
  for (Parameter* parameter : gathered_) {
    parameter->let_go();
  }
}

}  // namespace inphase
