#include "sample/turn_sampler.h"

#include <map>

#include "kernels/chunk.h"
#include "sample/speculation.h"

namespace inphase {
namespace {

constexpr int64_t kStepsOfAPrefill = 4;  // roughly the decode steps that a short prefill costs
constexpr int64_t kMostStepsWaited = 32;

}  // namespace

TurnSampler::TurnSampler(Sampler& sampler, SamplingOptions options)
    : sampler_(sampler), options_(settle_speculation(sampler.model(), std::move(options))) {
  options_.group_size = 1;
  check_options(sampler.model(), options_);
}

void TurnSampler::submit(Turn turn, int64_t episodes) {
  check_prompt(sampler_.model(), turn.prompt, turn.id.episode, options_);
  const int64_t length = std::ssize(turn.prompt.tokens) + options_.reply_limit(turn.prompt) - 1;
  if (!batcher_ || (length > batcher_->capacity().longest_sequence() &&
                    !sampler_.grow_for_turns(*batcher_, length, episodes, options_))) {
    reopen(length, episodes);
  }
  turn.prompt.episode = turn.id.episode;
  (turn.id.number > 0 ? later_turns_ : first_turns_).push_back({std::move(turn)});
}

/// Divides the memory anew between slots and pages. Running turns keep their tokens and are
/// requeued.
void TurnSampler::reopen(int64_t length, int64_t episodes) {
  if (batcher_) {
    batcher_->settle();
    take_answers();
    for (const auto& [number, id] : std::exchange(admitted_, {})) {
      Job& job = batcher_->scheduler().jobs().at(number);
      job.prompt.begun = {job.members.front().reply};
      later_turns_.push_front({{id, std::move(job.prompt)}});
    }
    answered_jobs_.clear();
    earlier_prefill_tokens_ = prefill_tokens();
    batcher_.reset();
  }
  batcher_ = sampler_.open_for_turns(length, episodes, options_);
}

/// A prefill stalls all running turns, however few it admits. So turns wait until they have lost
/// about as many tokens as the prefill will cost the others.
bool TurnSampler::is_time_to_admit(int64_t steps) {
  const int64_t ready = std::min(std::ssize(later_turns_) + std::ssize(first_turns_), free_seats());
  if (ready == 0) {
    return false;
  }
  steps_waited_ += steps;
  tokens_forgone_ += steps * ready;
  return steps_waited_ > kMostStepsWaited ||
         tokens_forgone_ >= kStepsOfAPrefill * std::ssize(admitted_);
}

void TurnSampler::admit() {
  steps_waited_ = tokens_forgone_ = 0;
  std::map<Tokens, std::vector<Images>> first_prompts;
  const auto is_repeat = [&](const Prompt& prompt) {
    std::vector<Images>& seen = first_prompts[prompt.tokens];
    if (std::ranges::find(seen, prompt.images) != seen.end()) {
      return true;
    }
    seen.push_back(prompt.images);
    return false;
  };
  for (std::deque<Waiting>* queue : {&later_turns_, &first_turns_}) {
    std::vector<Waiting> twins;
    for (; !queue->empty() && std::ssize(twins) < free_seats(); queue->pop_front()) {
      auto& [turn, awaited_twin] = queue->front();
      // A group's episodes share a prompt. Defer the duplicates, so that they hit the prefix cache.
      if (queue == &first_turns_ && std::ssize(turn.prompt.tokens) > kernels::kPageTokens &&
          !awaited_twin && is_repeat(turn.prompt)) {
        twins.push_back({std::move(turn), /*awaited_twin=*/true});
        continue;
      }
      SamplingOptions own = options_;
      own.seed = RandomKey(options_.seed).with(turn.id.episode).bits();
      admitted_[batcher_->scheduler().add(std::move(turn.prompt), own, turn.id.number).id] =
          turn.id;
    }
    queue->insert(queue->begin(), twins.begin(), twins.end());
  }
}

void TurnSampler::take_answers() {
  Scheduler& scheduler = batcher_->scheduler();
  for (const int64_t job : scheduler.take_finished_jobs()) {
    answers_.push_back(
        {admitted_.extract(job).mapped(), scheduler.jobs().at(job).members.front().reply});
    answered_jobs_.push_back(job);
    check_reply(answers_.back().reply);
  }
}

std::vector<Answer> TurnSampler::run(int64_t steps) {
  if (!batcher_) {
    return {};
  }
  if (is_time_to_admit(steps)) {
    admit();
  }
  Scheduler& scheduler = batcher_->scheduler();
  for (int64_t step = 0; step < steps; ++step) {
    if (!batcher_->advance()) {
      TORCH_CHECK(scheduler.finished(), "the sampler has nothing that it can run");
      break;
    }
  }
  for (const int64_t job : std::exchange(answered_jobs_, {})) {
    scheduler.remove(job);
  }
  take_answers();
  return std::exchange(answers_, {});
}

void TurnSampler::settle() {
  if (batcher_) {
    batcher_->settle();
  }
}

int64_t TurnSampler::prefill_tokens() const {
  return earlier_prefill_tokens_ + (batcher_ ? batcher_->stats().prefill_tokens : 0);
}

}  // namespace inphase
