#include "sample/sampler.h"

#include <numeric>

#include "core/device.h"
#include "core/error.h"
#include "kernels/delta_recent.h"
#include "layers/unpacking.h"
#include "ops/graphs.h"
#include "sample/speculation.h"

namespace inphase {
namespace {

/// The ranks of a replica each run the same schedule, so they all take the least, or all refuse.
CacheCapacity agree_on_capacity(const Model& model, const std::function<CacheCapacity()>& plan) {
  CacheCapacity capacity;
  std::string refusal = "the longest sequence does not fit in another rank's sampling cache";
  try {
    capacity = plan();
  } catch (const InputError& error) {
    capacity = {};  // GCC may have built part of the result in place
    refusal = error.what();
  }
  for (int64_t* count : {&capacity.slots, &capacity.pages, &capacity.prefix_slots}) {
    *count = model.mesh().least_in_replica(*count);
  }
  require(capacity.slots > 0, refusal);
  return capacity;
}

/// A generous bound on the temporaries of decode steps, of which logits are the largest.
int64_t most_graph_bytes(const Model& model, const CacheCapacity& capacity) {
  const int64_t rows = std::max(capacity.slots, capacity.drafting * kernels::kMostDraftRows);
  return (int64_t{1} << 29) + unpacking_bytes(model.parameters(), /*with_backward=*/false) +
         rows * model.config().vocab_size * 3 * int64_t{sizeof(float)};
}

/// The prompts' numbers, in the order in which they are to start.
std::vector<int64_t> starting_order(const std::vector<Prompt>& prompts,
                                    const SamplingOptions& options) {
  std::vector<int64_t> order(prompts.size());
  std::iota(order.begin(), order.end(), 0);
  if (options.longest_first) {
    std::ranges::stable_sort(order, std::greater(), [&](int64_t index) {
      const Prompt& prompt = prompts[index];
      const int64_t limit = options.reply_limit(prompt);
      return prompt.earlier ? std::min(prompt.earlier->longest, limit) : limit;
    });
  }
  return order;
}

std::vector<Reply> replies_of(const Job& job) {
  std::vector<Reply> replies(job.members.size());
  std::ranges::transform(job.members, replies.begin(), &Sequence::reply);
  return replies;
}

// The hosts of a replica's ranks agree on their course when a group has ended, and this often.
constexpr int64_t kStepsBetweenAgreements = 16;

enum class Course { kStop, kSetAside, kGoOn };

/// The most final course that any rank of the replica asks for.
Course agree_on_course(const Mesh& mesh, const Watcher& watcher) {
  Course own = Course::kGoOn;
  if (watcher.should_stop && watcher.should_stop()) {
    own = Course::kStop;
  } else if (watcher.has_enough && watcher.has_enough()) {
    own = Course::kSetAside;
  }
  return static_cast<Course>(mesh.least_in_replica(static_cast<int64_t>(own)));
}

}  // namespace

int64_t Sampler::held_bytes() const {
  return decoder_ ? decoder_->capacity().bytes(model_.cache_layout()) : 0;
}

int64_t Sampler::spare_bytes() const {
  // The rest of the memory is for the activations of prefill and for logits.
  const int64_t reserved = unpacking_bytes(model_.parameters(), /*with_backward=*/false);
  const int64_t free = available_bytes(device()) + held_bytes() + visiting_state().bytes();
  return std::max<int64_t>(free - reserved, 0) / 5 * 4;
}

int64_t Sampler::budget_bytes(const SamplingOptions& options) const {
  return options.cache_bytes > 0 ? options.cache_bytes : spare_bytes();
}

std::unique_ptr<Batcher> Sampler::open(const Planner& plan, const SamplingOptions& options) {
  const int64_t budget = budget_bytes(options);
  const CacheCapacity capacity = agree_on_capacity(model_, [&] { return plan(budget); });
  const int64_t cache_bytes = std::max(capacity.bytes(model_.cache_layout()), held_bytes());
  if (const int64_t beside = visiting_state().bytes_with_gaps();
      beside > 0 && cache_bytes + beside > spare_bytes()) {
    visiting_state().leave();
  }
  if (!decoder_ || !decoder_->capacity().covers(capacity) || held_bytes() > budget) {
    release();
    decoder_ = std::make_unique<Decoder>(model_, capacity);
  }
  if (visiting_state().expands_segments() &&
      unreserved_bytes(device()) < most_graph_bytes(model_, capacity)) {
    release_cached_memory(device());
  }
  visiting_state().start_leaving();
  // Scheduling follows the plan, not a larger cache left by an earlier call, so that it repeats.
  return std::make_unique<Batcher>(model_, *decoder_, tuner_, capacity, options);
}

std::unique_ptr<Batcher> Sampler::open_for_turns(int64_t length, int64_t episodes,
                                                 const SamplingOptions& options) {
  const int64_t context = std::max(turn_length_, length);
  std::unique_ptr<Batcher> batcher = open(
      [&](int64_t budget) {
        return plan_turn_capacity(model_.cache_layout(), context, episodes, options, budget);
      },
      options);
  turn_length_ = context;
  return batcher;
}

bool Sampler::grow_for_turns(Batcher& batcher, int64_t length, int64_t episodes,
                             const SamplingOptions& options) {
  visiting_state().leave();
  // The decoder may have more slots than the batcher uses, and they take memory all the same.
  const CacheCapacity fitting = with_pages_for_turns(decoder_->capacity(), model_.cache_layout(),
                                                     length, episodes, budget_bytes(options));
  CacheCapacity grown = batcher.capacity();
  grown.pages = std::max(grown.pages, model_.mesh().least_in_replica(fitting.pages));
  grown.pages_per_sequence = std::max(grown.pages_per_sequence, fitting.pages_per_sequence);
  if (grown.longest_sequence() < length) {
    return false;
  }
  batcher.grow_to(grown);
  turn_length_ = std::max(turn_length_, length);
  return true;
}

std::vector<Reply> Sampler::generate(const std::vector<Prompt>& prompts,
                                     const SamplingOptions& asked, const Watcher& watcher) {
  const SamplingOptions options = settle_speculation(model_, asked);
  check_options(model_, options);
  for (size_t index = 0; index < prompts.size(); ++index) {
    check_prompt(model_, prompts[index], index, options);
  }
  stats_ = {};
  if (prompts.empty()) {
    return {};
  }
  const std::unique_ptr<Batcher> batcher = open(
      [&](int64_t budget) {
        return plan_capacity(model_.cache_layout(), prompts, options, budget);
      },
      options);
  Scheduler& scheduler = batcher->scheduler();
  const std::vector<int64_t> prompt_of_job = starting_order(prompts, options);
  for (const int64_t index : prompt_of_job) {
    scheduler.add(prompts[index], options, options.first_prompt + index);
  }
  const Mesh& mesh = model_.mesh();
  int64_t steps_to_agreement = 0;
  for (Course course = Course::kGoOn; course == Course::kGoOn && !scheduler.finished();) {
    if (--steps_to_agreement <= 0) {
      course = agree_on_course(mesh, watcher);
      steps_to_agreement = mesh.tp.size() * mesh.pp.size() > 1 ? kStepsBetweenAgreements : 1;
    }
    if (course == Course::kStop) {
      throw Interrupted();
    }
    if (course == Course::kSetAside) {
      batcher->settle();
    } else {
      const bool has_run = batcher->advance();
      TORCH_CHECK(has_run, "the sampler has nothing that it can run");
    }
    for (const int64_t job : scheduler.take_finished_jobs()) {
      steps_to_agreement = 0;
      for (const Sequence& member : scheduler.jobs().at(job).members) {
        check_reply(member.reply);
      }
      if (watcher.on_group) {
        watcher.on_group(prompt_of_job[job], replies_of(scheduler.jobs().at(job)));
      }
    }
  }
  stats_ = batcher->stats();
  std::vector<Reply> replies(prompts.size() * options.group_size);
  for (auto& [id, job] : scheduler.jobs()) {
    int64_t place = prompt_of_job[id] * options.group_size;
    for (Sequence& member : job.members) {
      check_reply(member.reply);
      replies[place++] = std::move(member.reply);
    }
  }
  return replies;
}

void Sampler::make_room_for_training() {
  visiting_state().finish_leaving();
  if (held_bytes() > available_bytes(model_.device()) / 4) {
    release();
  }
}

void Sampler::release() {
  [[maybe_unused]] const bool had_graphs = std::exchange(decoder_, nullptr) != nullptr;
  if (!visiting_state().expands_segments()) {
    release_cached_memory(device());
  } else if constexpr (kCudaBuilt) {
    if (had_graphs) {
      ops::cuda::free_ended_graphs();
    }
  }
}

}  // namespace inphase
