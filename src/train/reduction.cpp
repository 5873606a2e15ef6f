#include "train/reduction.h"

#include "train/offloading.h"

namespace inphase {
namespace {

/// Sums the tensors in place, with one all-reduce.
void all_reduce_together(const RankGroup& group, const Tensors& tensors) {
  if (group.size() == 1 || tensors.empty()) {
    return;
  }
  const Tensor flat = at::flatten_dense_tensors(tensors);
  group.all_reduce(flat);
  at::_foreach_copy_(tensors, at::unflatten_dense_tensors(flat, tensors));
}

}  // namespace

int64_t GradientReduction::transient_bytes(Model& model) {
  const auto bytes_of = [](const Parameter& parameter, int64_t copies) -> int64_t {
    const auto value = static_cast<int64_t>(parameter.options().dtype().itemsize());
    const int64_t each = copies * (value + (parameter.is_frozen() ? 0 : 4));
    const bool is_whole_at_times = parameter.is_sharded() && parameter.mesh().layout.fsdp;
    return is_whole_at_times ? c10::multiply_integers(parameter.spec().shape) * each : 0;
  };
  int64_t largest_alone = 0;
  for (const Parameter& parameter : model.parameters()) {
    largest_alone = std::max(largest_alone, bytes_of(parameter, 1));
  }
  int64_t largest_block = 0;
  for (const Block& block : model.blocks()) {
    int64_t bytes = 0;
    for (const Parameter* parameter : block.unit()) {
      bytes += bytes_of(*parameter, 2);  // weights and gradients each travel in a flat copy
    }
    largest_block = std::max(largest_block, bytes);
  }
  // One block computes while the previous bucket, which may be the embedding, is in flight.
  return largest_block + std::max(largest_alone, largest_block) +
         GradientTraffic::transient_bytes(model.blocks());
}

void GradientReduction::report_ready(const Unit& unit, bool last_microbatch) {
  if (mesh_.layout.fsdp || (mesh_.layout.overlap_grad_reduce && last_microbatch)) {
    start_bucket(unit);
  }
}

void GradientReduction::start_bucket(const Unit& unit) {
  Unit dense;
  Unit experts;
  for (Parameter* parameter : trained(unit)) {
    if (parameter->is_sharded()) {
      (parameter->spec().of_experts ? experts : dense).push_back(parameter);
    }
  }
  start_bucket_among(mesh_.replicas, std::move(dense));
  start_bucket_among(mesh_.expert_replicas, std::move(experts));
}

void GradientReduction::start_bucket_among(const RankGroup& replicas, Unit bucket) {
  if (bucket.empty()) {
    return;
  }
  finish_bucket();
  Tensors parts;
  for (Parameter* parameter : bucket) {
    parts.push_back(parameter->take_grad_by_owner());
    started_.insert(parameter);
  }
  const Tensor by_owner = parts.size() == 1 ? parts.front() : at::cat(parts, 1);
  bucket_ = std::move(bucket);
  bucket_sums_ = at::empty({by_owner.size(1)}, by_owner.options());
  bucket_pending_ =
      replicas.named("gradients").start_reduce_scatter(bucket_sums_, by_owner.flatten());
}

void GradientReduction::finish_bucket() {
  if (!bucket_pending_) {
    return;
  }
  std::exchange(bucket_pending_, {})();
  int64_t first = 0;
  for (Parameter* parameter : bucket_) {
    const Tensor sum = parameter->owned_grad().flatten();
    sum.add_(bucket_sums_.narrow(0, first, sum.numel()));
    first += sum.numel();
  }
  bucket_sums_ = Tensor();
}

void GradientReduction::finish() {
  if (!mesh_.layout.fsdp) {
    const auto start_rest = [&](Unit unit) {
      std::erase_if(unit, [&](const Parameter* parameter) { return started_.contains(parameter); });
      start_bucket(unit);
    };
    for (const Block& block : model_.blocks()) {
      start_rest(block.unit());
    }
    for (Parameter& parameter : model_.parameters()) {
      start_rest({&parameter});
    }
  }
  finish_bucket();
  sum_small_parameters();
  sum_copies_over_tp();
  sum_both_ends();
}

void GradientReduction::sum_small_parameters() {
  Tensors grads;
  for (Parameter* parameter : trained(model_.parameters().all())) {
    if (!parameter->spec().is_matrix() || parameter->spec().replicated) {
      grads.push_back(parameter->grad());
    }
  }
  all_reduce_together(mesh_.replicas.named("gradients"), grads);
}

void GradientReduction::sum_copies_over_tp() {
  // Where TP's ranks hold several different shards, each has its own slot in the sum.
  Tensors slots;
  Tensors own_slots;
  Tensors grads;
  for (const SectionRef& ref : sections_of(model_.parameters())) {
    const Split& split = ref.section().split;
    const int64_t holders = split.holders(mesh_.tp);
    if (ref.parameter->is_frozen() || !split.summed || holders == 1) {
      continue;
    }
    for (const OwnedShard& shard : ref.shards()) {
      const Tensor& grad = grads.emplace_back(shard.in_owned.of(ref.parameter->owned_grad()));
      slots.push_back(at::zeros({mesh_.tp.size() / holders, grad.numel()}, grad.options()));
      own_slots.push_back(slots.back()[mesh_.tp.rank() / holders].view(grad.sizes()).copy_(grad));
    }
  }
  all_reduce_together(mesh_.tp.named("gradient_copies"), slots);
  for (size_t index = 0; index < grads.size(); ++index) {
    grads[index].copy_(own_slots[index]);
  }
}

void GradientReduction::sum_both_ends() {
  for (Parameter* parameter : trained(model_.parameters().all())) {
    if (!parameter->spec().on_both_ends) {
      continue;
    }
    const Tensor& grad = parameter->owned_grad();
    const RankGroup ends = mesh_.pp.named("gradient_copies");
    if (ends.is_first()) {
      ends.start_sending(grad, ends.size() - 1)();
      ends.receive(grad, ends.size() - 1);
    } else {
      const Tensor other = at::empty_like(grad);
      ends.receive(other, 0);
      ends.start_sending(grad.add_(other), 0)();
    }
  }
}

}  // namespace inphase
