#pragma once

#include <deque>

#include "core/random.h"
#include "sample/capacity.h"
#include "sample/pool.h"

namespace inphase {

/// One reply in the making.
struct Sequence {
  const Prompt* prompt;
  int64_t limit;
  RandomKey random;
  Reply reply;

  /// Tokens that decode steps were launched for. The reply lacks one while a step is in flight.
  int64_t issued = 0;

  // While it runs:
  int32_t slot = -1;
  std::vector<int32_t> pages;

  /// The position of the token that the next decode step reads; all before it are cached.
  int64_t position() const { return std::ssize(prompt->tokens) + issued - 1; }
  int64_t last_position() const { return std::ssize(prompt->tokens) + limit - 2; }
};

/// Sequences with the same tokens so far, which start from one prefill into the first one's cache.
using Siblings = std::vector<Sequence*>;

/// Decides which sequences run, and owns their slots and pages. It never touches the device, so it
/// can plan a step while the one before is still running.
class Scheduler {
 public:
  Scheduler(const std::vector<Prompt>& prompts, const SamplingOptions& options,
            CacheCapacity capacity);

  /// Starts the waiting sequences that there is room for. A group shares its full pages.
  std::vector<Siblings> admit();

  /// The sequences of the next decode step, each with a page for its token. When pages run out, the
  /// youngest go back to waiting, and are prefilled again later.
  std::vector<Sequence*> plan_step();

  /// Notes that the planned step has been launched.
  void step_launched();

  /// Takes a token from a step. It is dropped if the sequence stopped while the step was in flight.
  void record(Sequence& sequence, int32_t token, float logprob);

  /// The prompts whose last reply has ended since the previous call.
  std::vector<int64_t> take_finished_prompts() { return std::exchange(finished_prompts_, {}); }
  std::vector<Reply> replies_to(int64_t prompt) const;

  bool finished() const { return unfinished_ == 0; }
  int64_t preemptions() const { return preemptions_; }
  std::vector<Reply> take_replies();

 private:
  int64_t members_that_fit(const Siblings& group) const;
  void start(const Siblings& group);
  void stop(Sequence& sequence);

  Tokens stop_tokens_;
  int64_t group_size_;
  std::vector<Sequence> sequences_;
  std::deque<Siblings> waiting_;
  std::vector<Sequence*> running_;  // oldest first
  std::vector<int64_t> finished_prompts_;
  Pool slots_;
  Pool pages_;
  int64_t unfinished_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace inphase
