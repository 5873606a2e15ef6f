#include "train/passes.h"

#include "core/autograd.h"
#include "core/device.h"
#include "layers/unpacking.h"
#include "train/mtp_loss.h"
#include "train/offloading.h"

namespace inphase {
namespace {

/// A block's input as a leaf, and its output if the graph between them was kept.
struct Visit {
  Tensor input;
  Tensor output;
};

/// A microbatch between its forward and its backward pass.
struct InFlight {
  const Microbatch* microbatch;
  Tensor embedded;  // only if a vision tower learns from it
  std::vector<Visit> visits;
  Tensor output;
  Pending sending;
};

/// One pipeline stage's forward and backward passes over a step. Both take microbatches in order.
class Stage {
 public:
  Stage(Model& model, ops::Distribution distribution, const TokenLoss& loss, Recompute recompute,
        GradientReduction& reduction)
      : model_(model),
        pp_(model.mesh().pp),
        distribution_(distribution),
        loss_(loss),
        recompute_(recompute),
        budget_(model, recompute),
        reduction_(reduction),
        offloaded_(model.blocks()),
        visiting_(model.parameters().visiting_state()),
        transient_bytes_(GradientReduction::transient_bytes(model) +
                         unpacking_bytes(model.parameters(), /*with_backward=*/true)) {}

  /// The most microbatches that are ever in flight.
  int64_t depth() const { return pp_.size() - pp_.rank(); }
  int64_t recomputed_blocks() const { return recomputed_; }

  void forward(const Microbatch& microbatch) {
    reduction_.finish_bucket();
    const bool is_first = first_.rows == 0;
    if (is_first) {
      first_ = {.rows = microbatch.rows(), .before = bytes_in_use() - visiting_.bytes()};
    }
    Tensor hidden = model_.stage_input(microbatch.batch, recompute_ == Recompute::kAll);
    const auto input_bytes = static_cast<int64_t>(hidden.nbytes());
    const int64_t block_inputs = input_bytes * (std::ssize(model_.blocks()) + 4);
    const bool has_logits = pp_.is_last() && model_.value_head() == nullptr;
    const int64_t logits = has_logits ? model_.head().working_bytes(microbatch.targets.size(0)) : 0;
    budget_.start_pass(logits + transient_bytes_ +
                       block_inputs * (depth() - std::ssize(in_flight_)));

    // An indexer's loss sums over TP only where it is recorded, and ranks may differ in `keep`.
    const bool must_record = microbatch.batch.index_loss.defined() && model_.mesh().tp.size() > 1;
    InFlight& pass =
        in_flight_.emplace_back(InFlight{&microbatch, hidden.requires_grad() ? hidden : Tensor()});
    Prefetch prefetch(model_.blocks().front().unit());
    for (const Block& block : model_.blocks()) {
      if (is_first) {
        visiting_.make_room(bytes_in_use());
      }
      const int64_t passing = prefetch.bytes() + (is_first ? visiting_.bytes() : 0);
      const bool keep = budget_.keep_next_block(passing, input_bytes * std::ssize(pass.visits));
      const Gathered weights(prefetch, unit_at(model_.blocks(), std::ssize(pass.visits) + 1));
      const Tensor input = as_leaf(hidden);
      const at::AutoGradMode grad_mode(keep || must_record);
      const Tensor output = block.forward(input, microbatch.batch, nullptr);
      pass.visits.push_back({input, keep ? output : Tensor()});
      hidden = output.detach();
    }
    if (is_first) {
      visiting_.leave();
      first_.after = bytes_in_use();
      first_.kept = std::ranges::count_if(
          pass.visits, [](const Visit& visit) { return visit.output.defined(); });
    }
    pass.output = hidden;
    if (!pp_.is_last()) {
      pass.sending = pp_.start_sending(pass.output, pp_.rank() + 1);
    }
    const std::vector<bool> kept = budget_.agree_on_kept();
    for (size_t index = 0; index < kept.size(); ++index) {
      if (!kept[index]) {
        pass.visits[index].output.reset();
      }
    }
  }

  /// `next` is null after the last microbatch.
  void backward(const Microbatch* next) {
    const bool is_last = next == nullptr;
    InFlight pass = std::move(in_flight_.front());
    in_flight_.pop_front();
    const ops::Batch& batch = pass.microbatch->batch;
    offloaded_.before_pass();
    Tensor grad = pp_.is_last() ? head_gradient(pass, is_last) : receive_gradient(pass);
    Prefetch prefetch(model_.blocks().back().unit());
    for (; !pass.visits.empty(); pass.visits.pop_back()) {
      const int64_t place = std::ssize(pass.visits) - 1;
      const Block& block = model_.blocks()[place];
      offloaded_.before_block(place);
      {
        const Gathered weights(prefetch, unit_at(model_.blocks(), place - 1));
        grad = block_gradient(block, pass.visits.back(), batch, grad);
      }
      offloaded_.after_block(place, is_last, is_last && bytes_in_use() < first_.after);
      fetch_optimizer_state(block, pass.microbatch->rows(), next);
      reduction_.report_ready(block.unit(), is_last);
    }
    batch.shared_picks.clear();
    if (pp_.is_first()) {
      model_.accumulate_embedding_grad(batch, grad);
      if (pass.embedded.defined()) {
        run_backward(pass.embedded, grad);
      }
      reduction_.report_ready({&model_.embedding().weight()}, is_last);
    } else {
      finish_sending();
      sending_back_ = model_.mesh().pp_back.start_sending(grad, pp_.rank() - 1);
    }
  }

  void finish() {
    finish_sending();
    reduction_.finish_bucket();
  }

 private:
  int64_t bytes_in_use() const { return memory_use(model_.device()).current; }

  /// It may take the memory that the first microbatch took, and the `next` will not. That one keeps
  /// all its blocks if it can.
  void fetch_optimizer_state(const Block& block, int64_t rows, const Microbatch* next) {
    if (visiting_.is_empty()) {
      return;
    }
    const int64_t of_all_blocks = (first_.after - first_.before) * std::ssize(model_.blocks()) /
                                  std::max<int64_t>(first_.kept, 1);
    const int64_t of_next = next == nullptr ? 0 : of_all_blocks / first_.rows * next->rows();
    const int64_t coming = first_.before + of_next + visiting_.bytes();
    visiting_.fetch_ahead(std::max(bytes_in_use(), coming), first_.after,
                          spare_traffic(block, rows));
  }

  /// From the last block's output to the loss, and back to that output's gradient.
  Tensor head_gradient(const InFlight& pass, bool is_last) {
    const Microbatch& microbatch = *pass.microbatch;
    const Tensor input = as_leaf(pass.output);
    const Tensor hidden = model_.head_input(input, microbatch.batch);
    if (microbatch.mtp_loss.defined()) {
      train_mtp_head(model_, microbatch, hidden);
      reduction_.report_ready(model_.mtp_head()->unit(), is_last);
    }
    const Tensor x = microbatch.select_target_rows(hidden);
    if (const ValueHead* head = model_.value_head()) {
      const Tensor values = head->forward(x);
      loss_.preview(values.detach(), microbatch.first_target);
      run_backward(loss_(values, {}, microbatch.first_target) / model_.mesh().tp.size());
      return input.grad();
    }
    const ActiveAdapters adapters(microbatch.target_adapters);
    const Unit unit = model_.head().unit();
    const Gathered weights(unit);
    if (loss_.needs_preview()) {
      const at::NoGradGuard no_grad;
      loss_.preview(
          model_.head().score(x, microbatch.targets, distribution_, microbatch.target_masks)[0],
          microbatch.first_target);
    }
    run_backward(x, model_.head().backward(x, microbatch.targets, distribution_, loss_,
                                           microbatch.first_target, microbatch.target_masks));
    const bool embedding_adds_more = model_.config().tied_head && pp_.is_first();
    reduction_.report_ready(unit, is_last && !embedding_adds_more);
    return input.grad();
  }

  Tensor receive_gradient(const InFlight& pass) const {
    Tensor grad = at::empty_like(pass.output, at::MemoryFormat::Contiguous);
    model_.mesh().pp_back.receive(grad, pp_.rank() + 1);
    pass.sending();
    return grad;
  }

  Tensor block_gradient(const Block& block, Visit& visit, const ops::Batch& batch,
                        const Tensor& d_output) {
    if (!visit.output.defined()) {
      visit.output = block.recompute(visit.input, batch);
      ++recomputed_;
    }
    run_backward(visit.output, d_output);
    return visit.input.grad();
  }

  void finish_sending() {
    if (sending_back_) {
      std::exchange(sending_back_, {})();
    }
  }

  Model& model_;
  const RankGroup& pp_;
  ops::Distribution distribution_;
  const TokenLoss& loss_;
  Recompute recompute_;
  ActivationBudget budget_;
  GradientReduction& reduction_;
  GradientTraffic offloaded_;
  VisitingState& visiting_;
  int64_t transient_bytes_;
  std::deque<InFlight> in_flight_;
  Pending sending_back_;
  int64_t recomputed_ = 0;

  /// The bytes in use around the first forward pass, which has the most rows.
  struct {
    int64_t rows = 0;
    int64_t before = 0;
    int64_t after = 0;
    int64_t kept = 0;  // blocks
  } first_;
};

/// The blocks that the GPU's allocator caches for the largest microbatch then serve all the others,
/// and the smaller ones leave room for the optimizer's state to arrive.
std::vector<const Microbatch*> largest_first(const std::vector<Microbatch>& microbatches) {
  std::vector<const Microbatch*> order;
  order.reserve(microbatches.size());
  for (const Microbatch& microbatch : microbatches) {
    order.push_back(&microbatch);
  }
  std::ranges::stable_sort(order, std::greater(), &Microbatch::rows);
  return order;
}

}  // namespace

void gather_scores(const Mesh& mesh, const Tensor& values, bool of_own_share) {
  if (values.numel() > 0) {
    (of_own_share ? mesh.cp : mesh.replicas).named("scores").all_reduce(values);
    mesh.pp.named("scores").all_reduce(values);
  }
}

Scores score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution) {
  distribution.validate();
  const at::NoGradGuard no_grad;
  const int64_t count = microbatches.empty() ? 0 : microbatches.front().numbered_targets;
  const Tensor all = at::zeros({2, count}, model.options().dtype(at::kFloat));
  for (const Microbatch& microbatch : microbatches) {
    const Tensor hidden = model.forward(microbatch.batch, nullptr);
    if (!hidden.defined()) {
      continue;
    }
    const Tensor x = microbatch.select_target_rows(hidden);
    const Tensor own = all.narrow(1, microbatch.first_target, microbatch.targets.size(0));
    if (const ValueHead* head = model.value_head()) {
      own[0].copy_(head->forward(x));
    } else {
      const ActiveAdapters adapters(microbatch.target_adapters);
      const Gathered weights(model.head().unit());
      own.copy_(model.head().score(x, microbatch.targets, distribution, microbatch.target_masks));
    }
  }
  gather_scores(model.mesh(), all, count > 0 && microbatches.front().of_own_share);
  return {all[0], all[1]};
}

double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute, GradientReduction& reduction) {
  const at::AutoGradMode grad_mode(true);
  reduction.begin_passes();
  VisitingState& visiting = model.parameters().visiting_state();
  microbatches.empty() ? visiting.leave() : visiting.start_leaving();
  // Allocate the gradients first, so that the activation budget sees what is left.
  for (Parameter& parameter : model.parameters()) {
    if (!parameter.is_frozen() && !parameter.has_grad_on_host()) {
      model.mesh().layout.fsdp ? parameter.owned_grad() : parameter.grad();
    }
  }
  const std::vector<const Microbatch*> order = largest_first(microbatches);
  // The 1F1B schedule: once the pipeline is full, forward and backward passes alternate.
  Stage stage(model, distribution, loss, recompute, reduction);
  const int64_t count = std::ssize(microbatches);
  for (int64_t started = 0, finished = 0; finished < count; ++finished) {
    for (; started < std::min(finished + stage.depth(), count); ++started) {
      stage.forward(*order[started]);
    }
    stage.backward(finished + 1 < count ? order[finished + 1] : nullptr);
  }
  stage.finish();
  const int64_t visits = std::max<int64_t>(count * std::ssize(model.blocks()), 1);
  return static_cast<double>(stage.recomputed_blocks()) / static_cast<double>(visits);
}

}  // namespace inphase
