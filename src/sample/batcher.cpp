#include "sample/batcher.h"

#include <chrono>

#include "kernels/chunk.h"
#include "ops/batch_invariance.h"
#include "sample/prefill.h"
#include "sample/speculation.h"
#include "sample/steering.h"

namespace inphase {
namespace {

// Positions and page numbers are 32-bit, and this leaves them ample room.
constexpr int64_t kMaxNewTokens = int64_t{1} << 24;

/// The stages of a pipeline must all treat their prefix caches alike.
bool keeps_states(const Model& model, const CacheCapacity& capacity) {
  return capacity.prefix_slots > 0 && model.mesh().pp.any(model.cache_layout().slot_bytes() > 0);
}

}  // namespace

void check_options(const Model& model, const SamplingOptions& options) {
  options.distribution.validate();
  require(!options.keep_routes || model.routing().experts > 0,
          "--routing-replay needs a model with experts");
  for (const auto& [name, value] : {std::pair("group_size", options.group_size),
                                    std::pair("max_sequences", options.max_sequences),
                                    std::pair("prefill_tokens", options.prefill_tokens)}) {
    require(value > 0, name, " must be positive, but is ", value);
  }
}

void check_reply(const Reply& reply) {
  require(reply.failure.empty(), "a reply's grammar could not go on: ", reply.failure);
}

void check_prompt(const Model& model, const Prompt& prompt, size_t index,
                  const SamplingOptions& options) {
  const int64_t limit = options.reply_limit(prompt);
  require(limit > 0 && limit <= kMaxNewTokens, "max_new_tokens must be from 1 to ", kMaxNewTokens,
          ", but is ", limit);
  require(!prompt.tokens.empty(), "prompt ", index, " is empty; it needs a token");
  require(prompt.score_from.value_or(0) >= 0, "scoring cannot start before the prompt does");
  model.check_tokens(prompt.tokens, "prompt", index);
  require(prompt.grammar.empty() || options.grammars, "prompt ", index,
          " has a grammar, which this sampler cannot read");
  if (options.steering) {
    for (const auto& [token, bias] : options.steering->logit_bias) {
      model.check_tokens({token}, "the logit bias of prompt", index);
    }
  }
  // The last token is read by a decode step, which takes only text.
  model.check_images(prompt.images, std::ssize(prompt.tokens) - 1, "prompt", index);
  for (const Reply& reply : prompt.begun) {
    require(std::ssize(prompt.begun) == options.group_size &&
                (reply.ended || std::ssize(reply.tokens) < limit),
            "the begun replies to prompt ", index, " do not fit its group or its limit");
    model.check_tokens(reply.tokens, "a reply to prompt", index);
  }
}

Batcher::Batcher(const Model& model, Decoder& decoder, SpeculationTuner& tuner,
                 CacheCapacity capacity, SamplingOptions options)
    : model_(model),
      decoder_(decoder),
      tuner_(tuner),
      capacity_(capacity),
      options_(std::move(options)),
      scheduler_(capacity, keeps_states(model, capacity)) {
  tuner_.judge(options_.speculation);
}

Batcher::~Batcher() {
  // NCCL cannot shut down while a graph holds its collectives.
  if (model_.mesh().tp.size() > 1) {
    decoder_.drop_graphs();
  }
}

SamplerStats Batcher::stats() const {
  SamplerStats stats = stats_;
  stats.preemptions = scheduler_.preemptions();
  stats.cache_bytes = capacity_.bytes(model_.cache_layout());
  return stats;
}

void Batcher::grow_to(const CacheCapacity& capacity) {
  settle();
  decoder_.grow_to(capacity);
  scheduler_.grow_to(capacity.pages);
  capacity_ = capacity;
}

bool Batcher::advance(bool only_begun) {
  const at::NoGradGuard no_grad;
  // Batches depend on timing and on earlier steps, but a resumed run on a CPU must repeat.
  const ops::BatchInvariantCpuGemms batch_invariant;
  // Under EP, decoding goes on until the other ranks can take part in a prefill.
  const bool admits = !model_.mesh().lockstep->is_within_window() || scheduler_.running().empty();
  if (const auto admitted = admits ? scheduler_.admit(only_begun) : std::vector<Siblings>();
      !admitted.empty()) {
    stats_.prefill_tokens += prefill(model_, decoder_.cache(), scheduler_, admitted, options_);
    std::vector<Sequence*> started;
    for (const Siblings& group : admitted) {
      started.insert(started.end(), group.begin(), group.end());
    }
    decoder_.take_over(started);
  }
  const std::vector<Sequence*> sequences = scheduler_.plan_step();
  if (sequences.empty()) {
    const bool was_busy = !in_flight_.empty();
    settle();
    return was_busy;
  }
  const Speculation& speculation = options_.speculation;
  const bool is_steered = has_steered(sequences);
  const bool may_speculate = !is_steered && std::ssize(sequences) <= capacity_.drafting;
  const bool is_timed = may_speculate && speculation.batch == 0;
  const bool speculates = is_timed ? tuner_.should_speculate(sequences) : may_speculate;
  if ((speculates || is_steered) && !in_flight_.empty()) {
    settle();  // which may end some sequences, so the step is planned anew
    return true;
  }
  if (speculates && speculation.method == Speculation::Method::kMtp) {
    catch_up_mtp_head(model_, decoder_.cache(), sequences, options_);
  }
  remember_prefixes(sequences);
  const auto start = std::chrono::steady_clock::now();
  take_step(sequences, speculates);
  if (is_timed) {
    if (!speculates && speculation.method == Speculation::Method::kLookup) {
      rehearse_drafts(sequences, speculation.draft_tokens);
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    tuner_.note(sequences, speculates, seconds.count());
  }
  return true;
}

void Batcher::remember_prefixes(const std::vector<Sequence*>& sequences) {
  if (!scheduler_.keeps_prefixes()) {
    return;
  }
  const bool predicts = options_.speculation.method == Speculation::Method::kMtp;
  Copies states;
  for (Sequence* sequence : sequences) {
    const int64_t length = sequence->position();
    if (length % kernels::kPageTokens == 0 && !(predicts && sequence->unread_by_head > 0)) {
      scheduler_.remember(*sequence, length, states);
    }
  }
  decoder_.cache().copy_slots(states);
}

void Batcher::take_step(const std::vector<Sequence*>& sequences, bool speculates) {
  ++stats_.decode_steps;
  const bool lags =
      std::ranges::any_of(sequences, [](const Sequence* own) { return own->lag > 0; });
  if (speculates || lags) {
    ++stats_.speculative_steps;
    has_speculated_ = true;
    speculate(model_, decoder_, scheduler_, sequences, options_, speculates);
    return;
  }
  if (std::exchange(has_speculated_, false)) {
    decoder_.take_over(sequences);
  }
  in_flight_.push_back(decoder_.launch(sequences, options_));
  scheduler_.step_launched();
  // A GPU is kept one step ahead of the host, at the price of one wasted token after a stop token.
  take_results(model_.device().is_cuda() ? 1 : 0);
}

void Batcher::take_results(size_t steps_left) {
  for (; in_flight_.size() > steps_left; in_flight_.pop_front()) {
    in_flight_.front().report_to(scheduler_);
  }
}

}  // namespace inphase
