#include "train/plan.h"

#include "checkpoint/packed_weights.h"
#include "layers/unpacking.h"
#include "train/reduction.h"

namespace inphase {
namespace {

constexpr int64_t kFloatBytes = 4;

class StagePlanner {
 public:
  StagePlanner(Model& model, const PlannedStep& step)
      : model_(model),
        mesh_(model.mesh()),
        step_(step),
        value_bytes_(static_cast<int64_t>(model.options().dtype().itemsize())),
        row_bytes_(model.config().hidden_width * value_bytes_),
        stream_bytes_(stream_rows(mesh_, step.microbatch_rows) * row_bytes_),
        streams_(model.residual_width() / model.config().hidden_width) {}

  StagePlan make() const {
    StagePlan plan;
    const HostShares& shares = step_.optimizer.on_host;
    mark_offloaded_gradients(model_, shares.gradients);
    const Unit on_host =
        smallest_matrices(trained(model_.parameters().all()), step_.on_gpu ? shares.optimizer : 0);
    for (const Parameter& parameter : model_.parameters()) {
      const int64_t before = plan.memory.optimizer_on_host;
      add_state(parameter, std::ranges::count(on_host, &parameter) > 0, plan.memory);
      if (step_.optimizer.kind == OptimizerOptions::Kind::kAdamW && may_visit(parameter)) {
        plan.memory.visiting += plan.memory.optimizer_on_host - before;
      }
      add_parameter_traffic(parameter, plan);
    }
    plan.memory.page = model_.cache_layout().page_bytes();
    plan.memory.slot = model_.cache_layout().slot_bytes();
    add_activations(plan.memory);
    plan.work = row_work();

    add_copies_traffic(plan.sent_bytes);
    add_traffic_at_the_ends(plan.sent_bytes);
    add_traffic_of_blocks(plan.sent_bytes, Pass::kForward);
    add_traffic_of_blocks(plan.sent_bytes, Pass::kBackward);
    plan.sent_bytes["world"] = all_reduce_bytes(mesh_.world, sizeof(double));  // gradient norm
    plan.most_sent_bytes = plan.sent_bytes;
    add_traffic_of_blocks(plan.most_sent_bytes, Pass::kForward);
    add_traffic_of_blocks(plan.scoring_sent_bytes, Pass::kForward);
    plan.scoring_sent_bytes["pp"] = plan.sent_bytes["pp"];
    for (Traffic* sent : {&plan.sent_bytes, &plan.most_sent_bytes, &plan.scoring_sent_bytes}) {
      std::erase_if(*sent, [](const auto& entry) { return entry.second == 0; });
    }
    return plan;
  }

 private:
  enum class Pass : uint8_t { kForward, kBackward };

  bool has_logits() const { return mesh_.pp.is_last() && model_.value_head() == nullptr; }

  int64_t kept_bytes(const Block& block) const {
    const BranchCosts costs = block.costs();
    return step_.microbatch_rows *
               (row_bytes_ + costs.kept_values * value_bytes_ + costs.kept_bytes) +
           hyper_connection_bytes();
  }

  void add_activations(StageMemory& memory) const {
    int64_t kept = 0;
    int64_t largest_block = 0;
    for (const Block& block : model_.blocks()) {
      kept += kept_bytes(block);
      largest_block = std::max(largest_block, kept_bytes(block));
    }
    const int64_t in_flight = std::min(mesh_.pp.size() - mesh_.pp.rank(), step_.microbatches);
    const int64_t inputs = in_flight * streams_ * stream_bytes_ * (std::ssize(model_.blocks()) + 2);
    const int64_t logits =
        has_logits() ? Head::kernel_bytes(step_.microbatch_rows, model_.config().vocab_size) /
                           mesh_.tp.size()
                     : 0;
    const int64_t transient = GradientReduction::transient_bytes(model_);
    const int64_t fixed =
        transient + inputs + unpacking_bytes(model_.parameters(), /*with_backward=*/true);
    memory.activations = fixed + in_flight * kept + std::max(logits, largest_block);
    memory.least_activations =
        std::min(fixed + std::max(logits, 2 * largest_block), memory.activations);
    // Without gradients, only the weights' part of FSDP's buffers is needed.
    memory.scoring = transient * value_bytes_ / (value_bytes_ + kFloatBytes) +
                     std::max(logits, largest_block + unpacking_bytes(model_.parameters(),
                                                                      /*with_backward=*/false));
  }

  /// The model was declared for a CPU, where FP8 is always emulated.
  bool runs_in_fp8(const Parameter& parameter) const {
    const ParameterSpec& spec = parameter.spec();
    return spec.quantisation.format == ops::Quantisation::Format::kFp8 && step_.on_gpu &&
           parameter.model_dtype() == at::kBFloat16 && model_.numerics() == ops::Numerics::kFast &&
           spec.fits_fp8_cores();
  }

  int64_t packed_bytes(const Parameter& parameter) const {
    return parameter.spec().packing.bytes(parameter.spec().shape.front(), value_bytes_);
  }

  void add_matrix_work(const Block& block, const Parameter& parameter, RowWork& work) const {
    const int64_t elements = c10::multiply_integers(parameter.spec().shape);
    auto products = static_cast<double>(elements);
    const int64_t bytes = parameter.is_packed()
                              ? packed_bytes(parameter)
                              : elements * (runs_in_fp8(parameter) ? 1 : value_bytes_);
    if (parameter.spec().of_experts) {
      products *= work.routed_share * static_cast<double>(mesh_.ep.size());
      work.expert_bytes += bytes;
    } else {
      work.dense_bytes += bytes;
      const bool is_output = parameter.spec().sections.front().split.by_columns;
      if (is_output && block.skips_output_when_recomputed() && !runs_in_fp8(parameter)) {
        work.output_products += products;
      }
    }
    if (parameter.is_packed() && !runs_in_fp8(parameter)) {
      work.unpacked_bytes += elements * value_bytes_;
    }
    work.products += products;
    work.fp8_products += runs_in_fp8(parameter) ? products : 0;
    work.trained_products += parameter.is_frozen() ? 0 : products;
  }

  RowWork row_work() const {
    const RouterOptions& routing = model_.routing();
    RowWork work = {.routed_share = static_cast<double>(routing.per_token) /
                                    static_cast<double>(std::max<int64_t>(routing.experts, 1)),
                    .blocks = std::ssize(model_.blocks())};
    for (const Block& block : model_.blocks()) {
      for (const Parameter* parameter : block.unit()) {
        if (parameter->spec().is_matrix()) {
          add_matrix_work(block, *parameter, work);
        }
      }
      const BranchCosts costs = block.costs();
      work.key_products[costs.most_keys] += costs.key_products;
      work.kept_bytes += kept_bytes(block) / step_.microbatch_rows;
    }
    if (has_logits()) {
      const Parameter& head = model_.head().weight();
      work.head_products = c10::multiply_integers(head.spec().shape);
      work.trains_head = !head.is_frozen();
      work.dense_bytes += work.head_products * value_bytes_;
    }
    return work;
  }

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

  void add_state(const Parameter& parameter, bool on_host, StageMemory& memory) const {
    if (parameter.is_packed()) {
      memory.weights += packed_bytes(parameter);
      return;
    }
    const ParameterSpec& spec = parameter.spec();
    const bool is_gathered = mesh_.layout.fsdp && parameter.is_sharded();
    const int64_t owned = owned_elements(parameter);
    const int64_t held = is_gathered ? owned : whole_elements(parameter);
    const int64_t value = spec.is_matrix() ? value_bytes_ : kFloatBytes;
    const bool is_rounded = spec.quantisation.format != ops::Quantisation::Format::kNone;
    const int64_t rounded = !is_rounded || is_gathered ? 0 : runs_in_fp8(parameter) ? 1 : value;
    memory.weights += held * value;
    memory.quantised += held * rounded;
    if (!parameter.is_frozen() || spec.fixed) {
      (on_host ? memory.optimizer_on_host : memory.masters) += owned * (kFloatBytes - value);
    }
    if (parameter.is_frozen()) {
      return;
    }
    memory.reference += spec.of_adapter ? 0 : held * (value + rounded);
    (parameter.has_grad_on_host() ? memory.gradients_on_host : memory.gradients) +=
        held * kFloatBytes;
    const OptimizerOptions& optimizer = step_.optimizer;
    if (optimizer.kind != OptimizerOptions::Kind::kSgd) {
      const bool by_muon =
          optimizer.kind == OptimizerOptions::Kind::kMuon && is_hidden_matrix(spec);
      const auto moment = static_cast<int64_t>(at::elementSize(optimizer.moment_dtype));
      (on_host ? memory.optimizer_on_host : memory.moments) +=
          (by_muon ? 1 : 2) * owned * (spec.is_matrix() ? moment : kFloatBytes);
    }
  }

  void add_parameter_traffic(const Parameter& parameter, StagePlan& plan) const {
    Traffic& sent = plan.sent_bytes;
    const int64_t owned = owned_elements(parameter);
    const int64_t trained = parameter.is_frozen() ? 0 : 1;
    if (parameter.spec().on_both_ends) {
      sent["gradient_copies"] += trained * owned * kFloatBytes;
    }
    if (!parameter.is_sharded()) {
      sent["gradients"] += trained * all_reduce_bytes(parameter.replicas(), owned * kFloatBytes);
      return;
    }
    const int64_t others = parameter.replicas().size() - 1;
    int64_t gathers = trained;
    int64_t reductions = trained;
    if (mesh_.layout.fsdp) {
      const bool embeds = mesh_.pp.is_first() && &parameter == &model_.embedding().weight();
      const bool scores = has_logits() && std::ranges::count(model_.head().unit(), &parameter) > 0;
      const int64_t table_uses = int64_t{embeds} + int64_t{scores};
      gathers = step_.microbatches * (table_uses > 0 ? table_uses : 2);
      reductions *= step_.microbatches * std::max<int64_t>(table_uses, 1);
      plan.scoring_sent_bytes["weights"] +=
          step_.microbatches * std::max<int64_t>(table_uses, 1) * others * owned * value_bytes_;
    }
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
      const int64_t elements = c10::multiply_integers(place.shape_in(ref.section().shape));
      const int64_t row_elements = elements / place.rows.size * (mesh_.tp.size() / holders);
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

  int64_t gather_bytes(const BranchCosts& costs) const {
    const int64_t rows = mesh_.layout.sp ? stream_rows(mesh_, step_.microbatch_rows) : 0;
    return (mesh_.tp.size() - 1) * (rows * costs.sp_gathered_values * value_bytes_ +
                                    step_.microbatch_rows * costs.tp_gathered_bytes);
  }

  void add_traffic_at_the_ends(Traffic& sent) const {
    const int64_t ends = int64_t{mesh_.pp.is_first()} + int64_t{mesh_.pp.is_last()};
    const int64_t logit_sums = (mesh_.tp.size() - 1) * step_.microbatch_rows * 3 * kFloatBytes;
    const Traffic each = {
        {"tp", crossing_bytes() * ends},
        {"tp_logits", has_logits() ? logit_sums : 0},
        {"pp", mesh_.pp.is_last() ? 0 : streams_ * stream_bytes_},
        {"pp_back", mesh_.pp.is_first() ? 0 : streams_ * stream_bytes_},
    };
    add_for_each_microbatch(sent, each);
  }

  void add_traffic_of_blocks(Traffic& sent, Pass pass) const {
    const int64_t rows = step_.microbatch_rows;
    const int64_t other_cp = mesh_.cp.size() - 1;
    for (const Block& block : model_.blocks()) {
      const BranchCosts costs = block.costs();
      const int64_t gathered =
          costs.gathered_values + (pass == Pass::kForward ? costs.gathered_forward_values : 0);
      const Traffic each = {
          {"tp", crossing_bytes() + gather_bytes(costs)},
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

}  // namespace

std::vector<StagePlan> plan_stages(const ModelFolder& folder, LoadOptions options,
                                   const ParallelLayout& layout, const PlannedStep& step) {
  std::vector<StagePlan> stages;
  for (int64_t stage = 0; stage < layout.pp; ++stage) {
    options.mesh = {layout, layout.ranks() / layout.pp * stage};
    const auto model = folder.declare(options);
    choose_packings(folder, options, *model);
    stages.push_back(StagePlanner(*model, step).make());
  }
  return stages;
}

}  // namespace inphase
