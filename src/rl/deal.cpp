#include "rl/deal.h"

#include <algorithm>

namespace inphase {
namespace {

template <typename T>
Json as_message(const Tensor& values) {
  const Tensor dense = values.to(c10::CppTypeToScalarType<T>::value).contiguous();
  return to_bytes(
      std::vector<T>(dense.const_data_ptr<T>(), dense.const_data_ptr<T>() + dense.numel()));
}

template <typename T>
Tensor as_tensor(const Json& message) {
  const std::vector<T> values = from_bytes<T>(message);
  return at::tensor(at::ArrayRef(values));
}

/// Whether the world's first rank is in this rank's group of DP.
bool meets_first_rank(const Mesh& mesh) {
  return leads_replica(mesh) && mesh.cp.is_first();
}

}  // namespace

Deal::Deal(const Mesh& mesh, std::span<const int64_t> rows, std::span<const int64_t> targets)
    : mesh_(&mesh), runs_(even_runs(rows, mesh.dp.size())) {
  for (const Range& run : runs_) {
    targets_.push_back(c10::sum_integers(targets.subspan(run.begin, run.size)));
  }
}

Range Deal::owners(int64_t sequence) const {
  const int64_t owner = std::ranges::upper_bound(runs_, sequence, {}, &Range::end) - runs_.begin();
  return {owner * mesh_->cp.size(), mesh_->cp.size()};
}

Tensor Deal::gather(const Tensor& own) const {
  Tensors parts = {at::empty({0}, at::kFloat)};
  if (meets_first_rank(*mesh_)) {
    std::vector<Json> sent(mesh_->dp.size());
    sent.front() = as_message<float>(own);
    for (const Json& message : mesh_->dp.exchange(std::move(sent))) {
      if (!message.is_null()) {
        parts.push_back(as_tensor<float>(message));
      }
    }
  }
  return at::cat(parts);
}

Tensor Deal::scatter(const Tensor& all) const {
  Json own;
  if (meets_first_rank(*mesh_)) {
    std::vector<Json> sent(mesh_->dp.size());
    if (mesh_->dp.is_first() && all.defined()) {
      std::ranges::transform(all.split_with_sizes(targets_), sent.begin(), as_message<double>);
    }
    own = std::move(mesh_->dp.exchange(std::move(sent)).front());
  }
  own = from_leader(*mesh_, mesh_->cp.broadcast(std::move(own)));
  return own.is_null() ? Tensor() : as_tensor<double>(own);
}

LossGradient Deal::scatter(const LossGradient& all) const {
  LossGradient own = {.d_logprobs = scatter(all.d_logprobs),
                      .metrics = mesh_->world.broadcast(all.metrics).get<Metrics>()};
  if (const Tensor d_entropy = scatter(all.d_entropy.value_or(Tensor())); d_entropy.defined()) {
    own.d_entropy = d_entropy;
  }
  return own;
}

}  // namespace inphase
