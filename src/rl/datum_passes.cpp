#include "rl/datum_passes.h"

#include "core/device.h"

namespace inphase {
namespace {

void check_datum(const Model& model, const Datum& datum, size_t index) {
  require(!datum.inputs.empty() && !datum.targets.empty() &&
              datum.targets.size() % datum.inputs.size() == 0,
          "datum ", index, " has ", datum.inputs.size(), " inputs and ", datum.targets.size(),
          " targets");
  model.check_tokens(datum.inputs, "the input of datum", index);
  model.check_tokens(datum.targets, "the targets of datum", index);
  model.check_images(datum.images, std::ssize(datum.inputs), "datum", index);
  datum.values.map([&](const Tensor& values) {
    require(values.is_cpu() && values.sizes() == at::IntArrayRef{std::ssize(datum.targets)},
            "datum ", index, " needs one of each value for each target");
    return values;
  });
}

/// Collects whole datums into one microbatch.
class DatumPacker {
 public:
  explicit DatumPacker(int64_t first_target) : first_target_(first_target) {}

  int64_t rows() const { return rows_; }

  void add(const Datum& datum, TrainedAdapter* adapter) {
    const int64_t rows = std::ssize(datum.inputs);
    const int64_t targets = std::ssize(datum.targets);
    spans_.push_back({.tokens = datum.inputs, .images = datum.images});
    extend(input_runs_, {rows_, rows}, adapter);
    extend(target_runs_, {std::ssize(targets_), targets}, adapter);
    targets_.insert(targets_.end(), datum.targets.begin(), datum.targets.end());
    for (int64_t target = 0; target < targets; ++target) {
      target_rows_.push_back(rows_ + target / (targets / rows));
    }
    rows_ += rows;
  }

  Microbatch finish(const Model& model, int64_t all_targets) const {
    Microbatch microbatch = {.batch = model.make_batch(spans_),
                             .first_target = first_target_,
                             .numbered_targets = all_targets,
                             .step_targets = all_targets,
                             .targets = upload(targets_, model.device())};
    if (std::ssize(targets_) != rows_) {
      microbatch.target_rows = upload(target_rows_, model.device());
    }
    if (!input_runs_.empty()) {
      microbatch.batch.adapters = TrainedAdapter::for_runs(input_runs_);
      microbatch.target_adapters = TrainedAdapter::for_runs(target_runs_);
    }
    return microbatch;
  }

 private:
  static void extend(std::vector<TrainedAdapter::Run>& runs, Range rows, TrainedAdapter* adapter) {
    if (!runs.empty() && runs.back().adapter == adapter) {
      runs.back().rows.size += rows.size;
    } else if (adapter != nullptr) {
      runs.push_back({rows, adapter});
    }
  }

  int64_t first_target_;
  int64_t rows_ = 0;
  std::vector<ops::Span> spans_;
  Tokens targets_;
  std::vector<int64_t> target_rows_;
  std::vector<TrainedAdapter::Run> input_runs_;
  std::vector<TrainedAdapter::Run> target_runs_;
};

/// Runs a backward pass if it is given a loss, and otherwise returns the log-probabilities.
using DatumPass =
    std::function<Tensor(std::vector<Microbatch> microbatches, const TokenLoss* loss)>;

std::vector<DatumResult> run_datums(const Model& model, std::span<const DatumRequest> requests,
                                    bool backward, int64_t microbatch_tokens,
                                    const DatumPass& pass) {
  std::vector<DatumPacker> packers;
  std::vector<DatumLoss::Request> losses;
  std::vector<const Datum*> data;
  std::vector<int64_t> lengths;
  int64_t targets = 0;
  for (const DatumRequest& request : requests) {
    require(!request.data.empty(), "a request has no data");
    const int64_t first = targets;
    for (const Datum& datum : request.data) {
      check_datum(model, datum, &datum - request.data.data());
      if (packers.empty() || packers.back().rows() + std::ssize(datum.inputs) > microbatch_tokens) {
        packers.emplace_back(targets);
      }
      packers.back().add(datum, request.adapter);
      data.push_back(&datum);
      targets += lengths.emplace_back(std::ssize(datum.targets));
    }
    losses.push_back({request.loss, {first, targets - first}});
  }
  const auto joined = [&](Tensor DatumTargets::*member) {
    Tensors parts;
    for (const Datum* datum : data) {
      parts.push_back(datum->values.*member);
    }
    return at::cat(parts).to(at::kFloat);
  };
  const DatumLoss loss(losses,
                       {joined(&DatumTargets::weights), joined(&DatumTargets::logprobs),
                        joined(&DatumTargets::advantages), joined(&DatumTargets::ratio_mask)},
                       Sequences(lengths), model.device());
  std::vector<Microbatch> microbatches;
  microbatches.reserve(packers.size());
  for (const DatumPacker& packer : packers) {
    microbatches.push_back(packer.finish(model, targets));
  }
  const Tensor scored = pass(std::move(microbatches), backward ? &loss : nullptr);
  const Tensor logprobs = (backward ? loss.logprobs() : scored).cpu();
  std::vector<DatumResult> results;
  for (const double sum : loss.sums(logprobs)) {
    const Range own = losses[results.size()].targets;
    results.push_back({logprobs.narrow(0, own.begin, own.size), sum});
  }
  return results;
}

}  // namespace

std::vector<DatumResult> run_on_adapters(Model& model, const std::vector<DatumRequest>& requests,
                                         bool backward, int64_t microbatch_tokens) {
  for (const DatumRequest& request : requests) {
    require(request.adapter != nullptr, "a request names no adapter");
  }
  const DatumPass pass = [&](const std::vector<Microbatch>& microbatches, const TokenLoss* loss) {
    if (loss == nullptr) {
      return score(model, microbatches, {}).logprobs;
    }
    GradientReduction reduction(model);
    accumulate_gradients(model, microbatches, {}, *loss, Recompute::kWhenMemoryIsShort, reduction);
    return Tensor();
  };
  if (!backward || model.numerics() != ops::Numerics::kExact) {
    return run_datums(model, requests, backward, microbatch_tokens, pass);
  }
  // Only the forward pass has the same bits in any batch, so here each request goes alone.
  std::vector<DatumResult> results;
  results.reserve(requests.size());
  for (const DatumRequest& request : requests) {
    results.push_back(run_datums(model, {&request, 1}, backward, microbatch_tokens, pass).front());
  }
  return results;
}

DatumResult run_on_trainer(Trainer& trainer, const DatumRequest& request, bool backward) {
  const DatumPass pass = [&](std::vector<Microbatch> microbatches, const TokenLoss* loss) {
    if (loss == nullptr) {
      return trainer.forward(microbatches).logprobs;
    }
    trainer.forward_backward(std::move(microbatches), *loss);
    return Tensor();
  };
  return run_datums(trainer.model(), {&request, 1}, backward, trainer.options().microbatch_tokens,
                    pass)
      .front();
}

}  // namespace inphase
