#include "train/muon.h"

#include <cmath>

#include "layers/sections.h"

namespace inphase {
namespace {

/// Brings the singular values of each matrix near 1, by five steps of a quintic Newton-Schulz
/// iteration. The input is [matrices, rows, columns].
Tensor newton_schulz(const Tensor& matrices) {
  constexpr double kLinear = 3.4445;
  constexpr double kCubic = -4.7750;
  constexpr double kQuintic = 2.0315;
  constexpr double kLeastNorm = 1e-7;
  constexpr int kSteps = 5;
  const bool is_tall = matrices.size(1) > matrices.size(2);
  // Row by row first, since the CPU's float32 norm loses digits on a large tensor.
  const Tensor of_rows = at::linalg_vector_norm(matrices, 2, 2, /*keepdim=*/true, at::kFloat);
  const Tensor norms = at::linalg_vector_norm(of_rows, 2, 1, /*keepdim=*/true);
  Tensor x =
      (is_tall ? matrices.mT() : matrices) / norms.to(matrices.dtype()).clamp_min(kLeastNorm);
  for (int step = 0; step < kSteps; ++step) {
    const Tensor gram = at::bmm(x, x.mT());
    x = at::baddbmm(x, at::baddbmm(gram, gram, gram, kCubic, kQuintic), x, kLinear);
  }
  return is_tall ? x.mT() : x;
}

/// It is the same on all ranks, unlike the size of a rank's shard.
int64_t whole_size(const Parameter& parameter) {
  int64_t size = 0;
  for (const Section& section : parameter.spec().sections) {
    size += c10::multiply_integers(section.shape);
  }
  return size;
}

}  // namespace

void Muon::add(Parameter& parameter, Tensor momentum) {
  Entry entry = {&parameter, std::move(momentum)};
  std::ranges::transform(parameter.spec().sections, std::back_inserter(entry.matrices),
                         matrices_in_);
  std::vector<Entry>& list = !parameter.is_sharded()       ? unsharded_
                             : parameter.spec().of_experts ? of_experts_
                                                           : dense_;
  const auto size_of = [](const Entry& each) { return whole_size(*each.parameter); };
  const auto place = std::ranges::upper_bound(list, whole_size(parameter), {}, size_of);
  list.insert(place, std::move(entry));
}

/// Returns Nesterov's direction, in the model's dtype.
Tensor Muon::advance_momentum(const Entry& entry, double grad_scale) const {
  const Tensor grad = entry.parameter->owned_grad().mul_(grad_scale);
  const Tensor momentum = entry.momentum.to(grad.options()).lerp_(grad, 1 - options_.momentum);
  entry.momentum.copy_(momentum);
  return grad.lerp_(momentum, options_.momentum).to(entry.parameter->model_dtype());
}

/// In place. The rows of `stack` are whole matrices, one below the other.
void Muon::orthogonalise_stack(const Tensor& stack, int64_t rows_each) const {
  constexpr int64_t kMostElementsAtOnce = 1 << 27;
  const auto rows = static_cast<double>(rows_each);
  const auto columns = static_cast<double>(stack.size(1));
  const double scale = options_.matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                              : std::sqrt(std::max(1.0, rows / columns));
  const int64_t at_once = ceil_div(kMostElementsAtOnce, rows_each * stack.size(1));
  for (Tensor& some : stack.unflatten(0, {-1, rows_each}).split(at_once)) {
    at::mul_out(some, newton_schulz(some), at::scalar_tensor(scale, at::kDouble));
  }
}

/// In place. `direction` has all the rows of this rank's parameter.
void Muon::orthogonalise(const Entry& entry, const Tensor& direction) const {
  const ParameterSpec& spec = entry.parameter->spec();
  const RankGroup tp = entry.parameter->mesh().tp.named("muon");
  for (size_t index = 0; index < spec.sections.size(); ++index) {
    const Section& section = spec.sections[index];
    const int64_t rows_each = section.shape[0] / entry.matrices[index];
    if (spec.of_experts || section.split.holders(tp) == tp.size()) {
      orthogonalise_stack(section.place().of(direction), rows_each);
      continue;
    }
    // The ranks of TP put the matrix together, and each then keeps its own part of the result.
    const std::vector<OwnedShard> shards =
        SectionRef{entry.parameter, index}.shards_among({0, spec.shape[0]});
    const Tensor whole = at::zeros(section.shape, direction.options());
    if (tp.rank() % section.split.copies == 0) {
      for (const auto& [in_whole, in_own] : shards) {
        in_whole.of(whole).copy_(in_own.of(direction));
      }
    }
    tp.all_reduce(whole);
    orthogonalise_stack(whole, rows_each);
    for (const auto& [in_whole, in_own] : shards) {
      in_own.of(direction).copy_(in_whole.of(whole));
    }
  }
}

/// Takes and returns this replica's rows of each parameter.
Tensors Muon::orthogonalise_round(std::span<const Entry> round, Tensors directions) const {
  const Parameter& first = *round.front().parameter;
  if (!first.is_sharded()) {
    orthogonalise(round.front(), directions.front());
    return directions;
  }
  const RankGroup replicas = first.replicas().named("muon");
  const bool has_one = replicas.rank() < std::ssize(round);
  AllToAllSplits sizes = {
      .sent = std::vector<int64_t>(replicas.size()),
      .received = std::vector(replicas.size(), has_one ? directions[replicas.rank()].numel() : 0)};
  for (size_t index = 0; index < round.size(); ++index) {
    directions[index] = directions[index].flatten();
    sizes.sent[index] = directions[index].numel();
  }
  const Tensor collected = replicas.all_to_all(at::cat(directions), sizes);
  if (has_one) {
    const Entry& own = round[replicas.rank()];
    orthogonalise(own, collected.view({-1, own.parameter->spec().shape[1]}));
  }
  return replicas.all_to_all(collected, sizes.reversed()).split_with_sizes(sizes.sent);
}

void Muon::update(double lr, double weight_decay, double grad_scale) const {
  for (std::span<const Entry> rest :
       std::array<std::span<const Entry>, 3>{unsharded_, dense_, of_experts_}) {
    while (!rest.empty()) {
      const Parameter& first = *rest.front().parameter;
      const int64_t workers = first.is_sharded() ? first.replicas().size() : 1;
      const auto round = rest.first(std::min(workers, std::ssize(rest)));
      Tensors directions;
      for (const Entry& entry : round) {
        directions.push_back(advance_momentum(entry, grad_scale));
      }
      const Tensors updates = orthogonalise_round(round, std::move(directions));
      for (size_t index = 0; index < round.size(); ++index) {
        const ops::MasterWeights& owned = round[index].parameter->owned();
        const Tensor master = owned.read();
        owned.write(master.mul_(1 - lr * weight_decay).add_(updates[index].view_as(master), -lr));
        round[index].parameter->release_grad();  // it may have come from the host
      }
      rest = rest.subspan(round.size());
    }
  }
}

}  // namespace inphase
