#pragma once

#include <deque>
#include <map>

#include "sample/capacity.h"
#include "sample/prefix_cache.h"
#include "sample/sequence.h"

namespace inphase {

/// Decides which sequences run, and owns their slots and pages. It never touches the device, so it
/// can plan a step while the one before is still running.
class Scheduler {
 public:
  /// Prefix caching is on if `capacity` has prefix slots. `has_state` is false if slots are empty.
  explicit Scheduler(CacheCapacity capacity, bool has_state = true);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  /// Jobs are numbered from 0. `place` is the prompt's index among those that share the seed.
  Job& add(Prompt prompt, const SamplingOptions& options, int64_t place);

  /// No step may be in flight.
  void remove(int64_t job);

  std::map<int64_t, Job>& jobs() { return jobs_; }
  const std::vector<Sequence*>& running() const { return running_; }

  /// Starts the waiting sequences that there is room for. A group shares its full pages.
  std::vector<Siblings> admit(bool only_begun = false);

  /// Returns the sequences of the next decode step, each with a page for its token. When pages run
  /// out, the youngest are preempted.
  std::vector<Sequence*> plan_step();

  /// Sends a running sequence back to waiting, to be prefilled again later.
  void preempt(Sequence& sequence);

  /// Notes that the planned step has been launched.
  void step_launched();

  /// Takes a token from a step. It is dropped if the sequence stopped while the step was in flight.
  void record(Sequence& sequence, int32_t token, float logprob);

  void grow_to(int64_t pages) { pages_.grow_to(pages); }

  bool keeps_prefixes() const { return seats_ < slots_.size(); }

  /// Adds the sequence's first `length` tokens to the prefix cache, and the slot copy that this
  /// needs to `copies`. `length` must fill whole pages, and be exactly what the recurrent state has
  /// seen.
  void remember(Sequence& sequence, int64_t length, Copies& copies);

  /// Clears the prefix cache when the weights change. Running sequences will not be cached either.
  void forget_prefixes();

  /// The jobs whose last reply has ended since the previous call.
  std::vector<int64_t> take_finished_jobs() { return std::exchange(finished_jobs_, {}); }

  bool finished() const { return unfinished_ == 0; }
  int64_t preemptions() const { return preemptions_; }

 private:
  int64_t free_seats() const { return seats_ - std::ssize(running_); }
  bool has_free(const Pool& pool, int64_t count);
  void take_prefix(Sequence& leader);
  int64_t members_that_fit(const Siblings& group);
  void start(const Siblings& group);
  void stop(Sequence& sequence);

  std::map<int64_t, Job> jobs_;
  std::deque<Siblings> waiting_;
  std::vector<Sequence*> running_;  // oldest first
  std::vector<int64_t> finished_jobs_;
  int64_t seats_;  // the most sequences that run at once
  Pool slots_;
  Pool pages_;
  PrefixCache prefixes_;
  int64_t next_job_ = 0;
  int64_t unfinished_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace inphase
