#include "rl/collect.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <condition_variable>
#include <future>

#include "core/error.h"

namespace inphase {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kStopPollInterval(20);

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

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

  bool is_drained() {
    const std::scoped_lock lock(mutex_);
    return closed_ && groups_.empty();
  }

  /// Waits only briefly.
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

double collect_in_turn(Sampler& sampler, const SamplingOptions& options, const Judge& judge,
                       Rollout& rollout) {
  const auto start = Clock::now();
  rollout.replies = sampler.generate(rollout.prompts, options, judge.should_stop);
  const double seconds = seconds_since(start);
  std::vector<int64_t> prompts;
  for (int64_t prompt = 0; prompt < std::ssize(rollout.prompts); ++prompt) {
    prompts.insert(prompts.end(), options.group_size, prompt);
  }
  rollout.rewards = judge.rewards(prompts, rollout.replies);
  return seconds;
}

double collect_overlapped(Sampler& sampler, const SamplingOptions& options, const Judge& judge,
                          Rollout& rollout) {
  GroupQueue queue;
  std::atomic<bool> abandoned = false;
  const at::Device device = sampler.device();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  std::future<double> sampling = std::async(std::launch::async, [&] {
    const auto close = c10::make_scope_exit([&] { queue.close(); });
    const c10::StreamGuard guard(stream);
    const auto start = Clock::now();
    rollout.replies = sampler.generate(
        rollout.prompts, options, [&] { return abandoned.load(); },
        [&](int64_t prompt, std::vector<Reply> replies) {
          queue.push({prompt, std::move(replies)});
        });
    return seconds_since(start);
  });
  // On an exception this ends the sampling, and then the future waits for its thread.
  const auto abandon = c10::make_scope_exit([&] { abandoned = true; });

  rollout.rewards.resize(rollout.prompts.size() * options.group_size);
  while (!queue.is_drained()) {
    if (judge.should_stop && judge.should_stop()) {
      throw Interrupted();
    }
    if (const std::optional<FinishedGroup> group = queue.pop()) {
      const std::scoped_lock may_use_the_gpu(ops::graph_capture_mutex());
      const std::vector<int64_t> prompts(options.group_size, group->prompt);
      std::ranges::copy(judge.rewards(prompts, group->replies),
                        rollout.rewards.begin() + group->prompt * options.group_size);
    }
  }
  return sampling.get();
}

}  // namespace inphase
