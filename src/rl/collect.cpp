#include "rl/collect.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <condition_variable>

#include "core/error.h"
#include "rl/sampling_thread.h"

namespace inphase {
namespace {

struct FinishedGroup {
  int64_t prompt;
  std::vector<Reply> replies;
};

/// Hands groups from the sampling thread to the rewarding one.
class GroupQueue {
 public:
  void push(FinishedGroup group) {
    const std::scoped_lock lock(mutex_);
    groups_.push_back(std::move(group));
    changed_.notify_one();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  bool is_closed() {
    const std::scoped_lock lock(mutex_);
    return closed_;
  }

  bool is_drained() {
    const std::scoped_lock lock(mutex_);
    return closed_ && groups_.empty();
  }

  /// Waits for at most kStopPollInterval.
  std::optional<FinishedGroup> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kStopPollInterval, [&] { return closed_ || !groups_.empty(); });
    if (groups_.empty()) {
      return std::nullopt;
    }
    FinishedGroup group = std::move(groups_.front());
    groups_.pop_front();
    return group;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<FinishedGroup> groups_;
  bool closed_ = false;
};

}  // namespace

std::vector<Reply> generate_overlapped(Sampler& sampler, const std::vector<Prompt>& prompts,
                                       const SamplingOptions& options, const Watcher& watcher,
                                       const std::function<void()>& meanwhile) {
  GroupQueue queue;
  std::atomic<bool> abandoned = false;
  std::atomic<bool> enough = false;
  const Watcher relay = {
      .should_stop = [&] { return abandoned.load(); },
      .on_group =
          [&](int64_t prompt, std::vector<Reply> replies) {
            queue.push({prompt, std::move(replies)});
          },
      .has_enough = [&] { return enough.load(); },
  };
  std::future<std::vector<Reply>> sampling = start_sampling_thread(sampler.device(), [&] {
    const auto close = c10::make_scope_exit([&] { queue.close(); });
    return sampler.generate(prompts, options, relay);
  });
  // On an exception this ends the sampling, and then the future waits for its thread.
  const auto abandon = c10::make_scope_exit([&] { abandoned = true; });

  while (!queue.is_drained()) {
    if (watcher.should_stop && watcher.should_stop()) {
      throw Interrupted();
    }
    std::optional<FinishedGroup> group = queue.pop();
    const std::scoped_lock may_use_the_gpu(ops::graph_capture_mutex());
    if (group) {
      watcher.on_group(group->prompt, std::move(group->replies));
    }
    if (!queue.is_closed()) {
      meanwhile();
      enough = watcher.has_enough && watcher.has_enough();
    }
  }
  return sampling.get();
}

}  // namespace inphase
