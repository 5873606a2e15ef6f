#include "sample/speculation.h"

#include "core/device.h"
#include "kernels/delta_recent.h"
#include "sample/cached_pass.h"
#include "sample/drafts.h"
#include "sample/steering.h"

namespace inphase {
namespace {

using Method = Speculation::Method;

constexpr int64_t kMostLag = 8;

/// A draft stays within its page. So it needs no more memory, and at an edge no state lags.
int64_t room_for_draft(const Sequence& sequence, int64_t wanted) {
  const int64_t in_page = kernels::kPageTokens - 1 - sequence.position() % kernels::kPageTokens;
  return sequence.lag >= kMostLag
             ? 0
             : std::min({wanted, in_page, sequence.limit - sequence.issued - 1});
}

std::vector<Tokens> plan_drafts(const std::vector<Sequence*>& sequences, Method method,
                                int64_t wanted) {
  count_ngrams(sequences);
  std::vector<Tokens> drafts(sequences.size());
  std::ranges::transform(sequences, drafts.begin(), [&](const Sequence* own) {
    return look_up_draft(*own, room_for_draft(*own, wanted), method == Method::kMtp);
  });
  return drafts;
}

/// Hands on the tokens drawn after a sequence's rows, as far as the guesses in those rows were
/// right. Returns how many were.
int64_t record_drawn(Scheduler& scheduler, Sequence& sequence, std::span<const int32_t> draft,
                     const int32_t* drawn, const int32_t* logprob_bits) {
  int64_t right = 0;
  for (;; ++right) {
    ++sequence.issued;
    sequence.hits.note(right > 0);
    scheduler.record(sequence, drawn[right], std::bit_cast<float>(logprob_bits[right]));
    if (sequence.reply.ended || right == std::ssize(draft) || drawn[right] != draft[right]) {
      break;
    }
  }
  sequence.reply.drafted += std::ssize(draft);
  sequence.reply.accepted += right;
  return right;
}

void speculate_on_kernels(DraftChecker& checker, Scheduler& scheduler,
                          const std::vector<Sequence*>& sequences, const SamplingOptions& options) {
  const Speculation& speculation = options.speculation;
  const int64_t wanted = std::min<int64_t>(speculation.draft_tokens, kernels::kMostDraftRows - 1);
  const std::vector<Tokens> drafts = plan_drafts(sequences, speculation.method, wanted);
  const Tensor results = checker.check(sequences, drafts, options);
  const auto values = results.accessor<int32_t, 3>();
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const std::span draft(values[0][index].data() + 1, drafts[index].size());
    record_drawn(scheduler, *sequences[index], draft, values[1][index].data(),
                 values[2][index].data());
  }
}

/// A speculative step as a prefill, for models without decode kernels.
class Round {
 public:
  Round(const Model& model, Decoder& decoder, std::vector<Sequence*> sequences,
        std::vector<Tokens> drafts)
      : model_(model),
        cache_(decoder.cache()),
        sequences_(std::move(sequences)),
        drafts_(std::move(drafts)),
        has_state_(model.cache_layout().slot_bytes() > 0),
        last_slot_(decoder.capacity().all_slots() - 1) {}

  void verify() {
    std::vector<Tokens> inputs(sequences_.size());
    std::vector<ops::Span> spans;
    std::vector<float> uniforms;
    RowDistributions distributions;
    Copies backups;
    int64_t first_row = 0;
    for (int64_t index = 0; index < std::ssize(sequences_); ++index) {
      const Sequence& sequence = *sequences_[index];
      const Tokens& draft = drafts_[index];
      const int64_t start = sequence.position() - sequence.lag;
      Tokens& input = inputs[index] = sequence.tokens(start, sequence.position() + 1);
      input.insert(input.end(), draft.begin(), draft.end());
      spans.push_back(span_of(sequence, input, start));
      for (int64_t ahead = 0; ahead <= std::ssize(draft); ++ahead) {
        drawn_rows_.push_back(first_row + sequence.lag + ahead);
        uniforms.push_back(sequence.uniform(ahead));
      }
      first_row += std::ssize(input);
      distributions.append(sequence.job->distribution, std::ssize(draft) + 1);
      if (has_state_ && !draft.empty()) {
        backups.from.push_back(sequence.slot);
        backups.to.push_back(last_slot_ - index);
      }
    }
    cache_.copy_slots(backups);
    batch_ = model_.make_batch(spans);
    hidden_ = run_model(model_, batch_, cache_);
    const Tensor drawn = hidden_.index_select(0, upload(drawn_rows_, model_.device()));
    const Tensor random = upload(uniforms, model_.device());
    // Steered sequences come here only without drafts, for states that lag to catch up.
    results_ = as_integers(has_steered(sequences_) ? draw_steered(model_, drawn, random, sequences_)
                                                   : distributions.draw(model_, drawn, random));
  }

  void accept(Scheduler& scheduler) {
    const Tensor results = results_.cpu();
    const auto values = results.accessor<int32_t, 2>();
    Copies rollbacks;
    for (int64_t index = 0, first = 0; index < std::ssize(sequences_); ++index) {
      Sequence& sequence = *sequences_[index];
      const Tokens& draft = drafts_[index];
      const int64_t right =
          record_drawn(scheduler, sequence, draft, &values[0][first], &values[1][first]);
      const bool rolls_back = has_state_ && right < std::ssize(draft) && !sequence.reply.ended;
      sequence.lag = rolls_back ? sequence.lag + right + 1 : 0;
      if (rolls_back) {
        rollbacks.from.push_back(last_slot_ - index);
        rollbacks.to.push_back(sequence.slot);
      }
      last_right_rows_.push_back(drawn_rows_[first + right]);
      first += std::ssize(draft) + 1;
    }
    cache_.copy_slots(rollbacks);
  }

  /// What it caches for rows after a wrong guess is written over before anything looks at it.
  void inform_mtp_head() const {
    const Tensor next_tokens =
        batch_.tokens.roll(-1).index_copy_(0, upload(drawn_rows_, model_.device()), results_[0]);
    feed_mtp_head(model_, cache_, batch_, hidden_, next_tokens,
                  {batch_.slots, upload(last_right_rows_, model_.device())});
  }

 private:
  const Model& model_;
  Cache& cache_;
  std::vector<Sequence*> sequences_;
  std::vector<Tokens> drafts_;
  bool has_state_;
  int64_t last_slot_;

  ops::Batch batch_;
  Tensor hidden_;
  std::vector<int64_t> drawn_rows_;
  Tensor results_;
  std::vector<int64_t> last_right_rows_;
};

}  // namespace

SamplingOptions settle_speculation(const Model& model, SamplingOptions options) {
  Speculation& speculation = options.speculation;
  speculation.rolls_back = !DraftChecker::serves(model);
  const Mesh& mesh = model.mesh();
  const char* obstacle = mesh.tp.size() * mesh.pp.size() * mesh.ep.size() > 1
                             ? "--tp, --sampler-tp, --pp or --ep"
                         : model.lora().by_row        ? "several adapters"
                         : options.keep_routes        ? "--routing-replay"
                         : model.span_alignment() > 1 ? "--exact on a GPU"
                                                      : nullptr;
  if (speculation.is_optional && (obstacle != nullptr || speculation.rolls_back)) {
    speculation = {};
  }
  if (speculation.is_on() && obstacle != nullptr) {
    refuse("--speculate does not go with ", obstacle);
  }
  require(speculation.method != Method::kMtp || model.mtp_head() != nullptr,
          "the model was loaded without its MTP head");
  return options;
}

void speculate(const Model& model, Decoder& decoder, Scheduler& scheduler,
               std::vector<Sequence*> sequences, const SamplingOptions& options, bool with_drafts) {
  sort_by_distribution(sequences);
  const Method method = options.speculation.method;
  if (method == Method::kMtp) {
    decoder.draft_vocabulary().follow(sequences);
  }
  if (DraftChecker* checker = decoder.draft_checker()) {
    speculate_on_kernels(*checker, scheduler, sequences, options);
    return;
  }
  std::vector<Tokens> drafts =
      plan_drafts(sequences, method, with_drafts ? options.speculation.draft_tokens : 0);
  if (method == Method::kMtp) {
    predict_drafts(model, decoder.cache(), decoder.draft_vocabulary(), sequences, drafts);
  }
  Round round(model, decoder, std::move(sequences), std::move(drafts));
  round.verify();
  round.accept(scheduler);
  if (method == Method::kMtp) {
    round.inform_mtp_head();
  }
}

}  // namespace inphase
