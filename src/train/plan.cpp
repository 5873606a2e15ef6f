#include "train/plan.h"

#include "train/reduction.h"

namespace inphase {
namespace {

constexpr int64_t kFloatBytes = 4;

/// What the first rank of one pipeline stage holds and sends.
class StagePlan {
 public:
  StagePlan(Model& model, const PlannedStep& step)
      : model_(model),
        mesh_(model.mesh()),
        step_(step),
        value_bytes_(static_cast<int64_t>(at::elementSize(step.dtype))),
        row_bytes_(model.config().hidden_width * value_bytes_),
        stream_bytes_(stream_rows(mesh_, step.microbatch_rows) * row_bytes_),
        streams_(model.residual_width() / model.config().hidden_width) {}

  LayoutPlan make() const {
    LayoutPlan plan;
    for (const Parameter& parameter : model_.parameters()) {
      plan.state_bytes += state_bytes(parameter);
      add_parameter_traffic(parameter, plan.sent_bytes);
    }
    add_copies_traffic(plan.sent_bytes);
    add_traffic_at_the_ends(plan.sent_bytes);
    add_traffic_of_blocks(plan.sent_bytes, Pass::kForward);
    add_traffic_of_blocks(plan.sent_bytes, Pass::kBackward);
    plan.sent_bytes["world"] = all_reduce_bytes(mesh_.world, sizeof(double));  // gradient norm
    plan.most_sent_bytes = plan.sent_bytes;
    add_traffic_of_blocks(plan.most_sent_bytes, Pass::kForward);

    int64_t kept = 0;
    int64_t largest_block = 0;
    for (const Block& block : model_.blocks()) {
      const BranchCosts costs = block.branch().costs();
      const int64_t bytes = step_.microbatch_rows *
                                (row_bytes_ + costs.kept_values * value_bytes_ + costs.kept_bytes) +
                            hyper_connection_bytes();
      kept += bytes;
      largest_block = std::max(largest_block, bytes);
    }
    const int64_t in_flight = std::min(mesh_.pp.size() - mesh_.pp.rank(), step_.microbatches);
    const int64_t inputs = in_flight * streams_ * stream_bytes_ * (std::ssize(model_.blocks()) + 2);
    const int64_t logits =
        mesh_.pp.is_last() ? Head::kernel_bytes(step_.microbatch_rows, model_.config().vocab_size) /
                                 mesh_.tp.size()
                           : 0;
    const int64_t fixed = plan.state_bytes + GradientReduction::transient_bytes(model_) + inputs;
    plan.peak_bytes = fixed + in_flight * kept + std::max(logits, largest_block);
    plan.least_peak_bytes = std::min(fixed + std::max(logits, 2 * largest_block), plan.peak_bytes);
    return plan;
  }

 private:
  enum class Pass : uint8_t { kForward, kBackward };

  static int64_t all_reduce_bytes(const RankGroup& group, int64_t bytes) {
    return 2 * bytes * (group.size() - 1) / group.size();
  }

  /// A hyper-connection saves the streams in float32, and the branch's input and output.
  int64_t hyper_connection_bytes() const {
    return streams_ == 1 ? 0 : stream_bytes_ * (streams_ * kFloatBytes / value_bytes_ + 2);
  }

  static int64_t owned_elements(const Parameter& parameter) {
    return c10::multiply_integers(parameter.owned_shape());
  }

  static int64_t whole_elements(const Parameter& parameter) {
    return owned_elements(parameter) * (parameter.is_sharded() ? parameter.replicas().size() : 1);
  }

  int64_t state_bytes(const Parameter& parameter) const {
    const int64_t owned = owned_elements(parameter);
    const int64_t held = mesh_.layout.fsdp ? owned : whole_elements(parameter);
    const bool is_matrix = parameter.spec().is_matrix();
    const int64_t value = is_matrix ? value_bytes_ : kFloatBytes;
    if (parameter.is_frozen()) {
      return held * value;
    }
    const int64_t moment =
        is_matrix ? static_cast<int64_t>(at::elementSize(step_.moment_dtype)) : kFloatBytes;
    const int64_t copies = step_.reference && step_.lora_rank == 0 ? 2 : 1;
    return held * (copies * value + kFloatBytes) + owned * (kFloatBytes - value + 2 * moment);
  }

  void add_parameter_traffic(const Parameter& parameter, Traffic& sent) const {
    const int64_t owned = owned_elements(parameter);
    const int64_t trained = parameter.is_frozen() ? 0 : 1;
    if (parameter.spec().on_both_ends) {
      sent["gradient_copies"] += trained * owned * kFloatBytes;
    }
    if (!parameter.is_sharded()) {
      sent["gradients"] += trained * all_reduce_bytes(parameter.replicas(), owned * kFloatBytes);
      return;
    }
    int64_t gathers = trained;
    int64_t reductions = trained;
    if (mesh_.layout.fsdp) {
      const bool embeds = mesh_.pp.is_first() && &parameter == &model_.embedding().weight();
      const bool scores = mesh_.pp.is_last() && &parameter == &model_.head().weight();
      const int64_t table_uses = int64_t{embeds} + int64_t{scores};
      gathers = step_.microbatches * (table_uses > 0 ? table_uses : 2);
      reductions *= step_.microbatches * std::max<int64_t>(table_uses, 1);
    }
    const int64_t others = parameter.replicas().size() - 1;
    sent["weights"] += gathers * others * owned * value_bytes_;
    sent["gradients"] += reductions * others * owned * kFloatBytes;
  }

  void add_copies_traffic(Traffic& sent) const {
    int64_t on_all = 0;
    std::vector<int64_t> by_replica(mesh_.replicas.size());  // which own different rows of a matrix
    for (const SectionRef& ref : sections_of(model_.parameters())) {
      const Split& split = ref.section().split;
      const int64_t holders = split.holders(mesh_.tp);
      if (ref.parameter->is_frozen() || !split.summed || holders == 1) {
        continue;
      }
      const Box place = ref.section().place();
      const int64_t row_elements = place.columns.size * (mesh_.tp.size() / holders);
      if (!ref.parameter->is_sharded()) {
        on_all += place.rows.size * row_elements;
        continue;
      }
      const int64_t owned = ref.parameter->owned_rows().size;
      for (int64_t owner = place.rows.begin / owned; owner * owned < place.rows.end(); ++owner) {
        by_replica[owner] += place.rows.meet({owner * owned, owned}).size * row_elements;
      }
    }
    const int64_t elements = on_all + std::ranges::max(by_replica);
    sent["gradient_copies"] += all_reduce_bytes(mesh_.tp, elements * kFloatBytes);
  }

  /// What TP sends to enter and leave one branch in one pass.
  int64_t crossing_bytes() const {
    return mesh_.layout.sp ? 2 * (mesh_.tp.size() - 1) * stream_bytes_
                           : all_reduce_bytes(mesh_.tp, stream_bytes_);
  }

  void add_traffic_at_the_ends(Traffic& sent) const {
    const int64_t ends = int64_t{mesh_.pp.is_first()} + int64_t{mesh_.pp.is_last()};
    const int64_t logit_sums = (mesh_.tp.size() - 1) * step_.microbatch_rows * 3 * kFloatBytes;
    const Traffic each = {
        {"tp", crossing_bytes() * ends},
        {"tp_logits", mesh_.pp.is_last() ? logit_sums : 0},
        {"pp", mesh_.pp.is_last() ? 0 : streams_ * stream_bytes_},
        {"pp_back", mesh_.pp.is_first() ? 0 : streams_ * stream_bytes_},
    };
    add_for_each_microbatch(sent, each);
  }

  void add_traffic_of_blocks(Traffic& sent, Pass pass) const {
    const int64_t rows = step_.microbatch_rows;
    const int64_t other_cp = mesh_.cp.size() - 1;
    for (const Block& block : model_.blocks()) {
      const BranchCosts costs = block.branch().costs();
      const int64_t gathered =
          costs.gathered_values + (pass == Pass::kForward ? costs.gathered_forward_values : 0);
      const Traffic each = {
          {"tp", crossing_bytes()},
          {"cp_attention",
           rows * costs.exchanged_values * value_bytes_ * other_cp / mesh_.cp.size()},
          {"cp_delta_net", other_cp * (costs.halo_values * value_bytes_ + costs.state_bytes)},
          {"cp_keys", other_cp * rows * value_bytes_ * gathered},
          {"ep", rows * costs.expert_bytes},
      };
      add_for_each_microbatch(sent, each);
    }
  }

  void add_for_each_microbatch(Traffic& sent, const Traffic& each) const {
    for (const auto& [purpose, bytes] : each) {
      sent[purpose] += bytes * step_.microbatches;
    }
  }

  Model& model_;
  const Mesh& mesh_;
  const PlannedStep& step_;
  int64_t value_bytes_;
  int64_t row_bytes_;
  int64_t stream_bytes_;  // of one microbatch's residual stream
  int64_t streams_;
};

void raise_to(Traffic& greatest, const Traffic& sent) {
  for (const auto& [purpose, bytes] : sent) {
    if (bytes > 0) {
      greatest[purpose] = std::max(greatest[purpose], bytes);
    }
  }
}

}  // namespace

LayoutPlan plan_layout(const ModelFolder& folder, const ParallelLayout& layout,
                       const PlannedStep& step) {
  LayoutPlan greatest;
  for (int64_t stage = 0; stage < layout.pp; ++stage) {
    const auto model = folder.declare({.dtype = step.dtype,
                                       .lora = {.rank = step.lora_rank, .alpha = 1},
                                       .mesh = {layout, layout.ranks() / layout.pp * stage}});
    const LayoutPlan plan = StagePlan(*model, step).make();
    greatest.state_bytes = std::max(greatest.state_bytes, plan.state_bytes);
    greatest.peak_bytes = std::max(greatest.peak_bytes, plan.peak_bytes);
    greatest.least_peak_bytes = std::max(greatest.least_peak_bytes, plan.least_peak_bytes);
    raise_to(greatest.sent_bytes, plan.sent_bytes);
    raise_to(greatest.most_sent_bytes, plan.most_sent_bytes);
  }
  return greatest;
}

}  // namespace inphase
