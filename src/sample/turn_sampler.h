#pragma once

#include "sample/sampler.h"

namespace inphase {

/// Answers the requests of episodes as they come. The prefix cache holds each episode's history
/// from one turn to the next, so the weights must not change while this lives.
class TurnSampler {
 public:
  TurnSampler(Sampler& sampler, SamplingOptions options);

  /// `episodes` estimates how many episodes run on this replica.
  void submit(Turn turn, int64_t episodes);

  /// Takes up to `steps` decode steps, and returns the turns that have ended.
  std::vector<Answer> run(int64_t steps);

  /// Waits for any step in flight.
  void settle();

  int64_t prefill_tokens() const;

 private:
  struct Waiting {
    Turn turn;
    bool awaited_twin = false;  // already deferred once behind a turn with the same prompt
  };

  void reopen(int64_t length, int64_t episodes);
  bool is_time_to_admit(int64_t steps);
  void admit();
  void take_answers();
  int64_t free_seats() const { return batcher_->capacity().slots - std::ssize(admitted_); }

  Sampler& sampler_;
  SamplingOptions options_;
  std::unique_ptr<Batcher> batcher_;

  // Episodes that have begun go first, while the cache still has their histories.
  std::deque<Waiting> later_turns_;
  std::deque<Waiting> first_turns_;
  std::map<int64_t, TurnId> admitted_;  // by job
  std::vector<Answer> answers_;
  std::vector<int64_t> answered_jobs_;  // kept while a step in flight may refer to them

  // Since the last admission:
  int64_t steps_waited_ = 0;
  int64_t tokens_forgone_ = 0;  // tokens that the waiting turns could have generated

  int64_t earlier_prefill_tokens_ = 0;
};

}  // namespace inphase
