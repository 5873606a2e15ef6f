#include "sample/sampler.h"

#include "core/device.h"
#include "core/error.h"

namespace inphase {
namespace {

void validate(const Model& model, const std::vector<Prompt>& prompts,
              const SamplingOptions& options) {
  options.distribution.validate();
  require(!options.keep_routes || model.routing().experts > 0,
          "--routing-replay needs a model with experts");
  for (const auto& [name, value] : {std::pair("group_size", options.group_size),
                                    std::pair("max_sequences", options.max_sequences),
                                    std::pair("prefill_tokens", options.prefill_tokens)}) {
    require(value > 0, name, " must be positive, but is ", value);
  }
  for (size_t index = 0; index < prompts.size(); ++index) {
    check_prompt(model, prompts[index], index, options);
  }
}

/// The ranks of a replica each run the same schedule, so they all take the least, or all refuse.
CacheCapacity agree_on_capacity(const Model& model, const std::vector<Prompt>& prompts,
                                const SamplingOptions& options, int64_t budget) {
  CacheCapacity capacity;
  std::string refusal = "the longest sequence does not fit in another rank's sampling cache";
  try {
    capacity = plan_capacity(model.cache_layout(), prompts, options, budget);
  } catch (const InputError& error) {
    capacity = {};  // GCC may have built part of the result in place
    refusal = error.what();
  }
  capacity.slots = model.mesh().least_in_replica(capacity.slots);
  capacity.pages = model.mesh().least_in_replica(capacity.pages);
  require(capacity.slots > 0, refusal);
  return capacity;
}

std::vector<Reply> replies_of(const Job& job) {
  std::vector<Reply> replies(job.members.size());
  std::ranges::transform(job.members, replies.begin(), &Sequence::reply);
  return replies;
}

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

CacheCapacity Sampler::prepare_decoder(const std::vector<Prompt>& prompts,
                                       const SamplingOptions& options) {
  // The rest of the memory is for the activations of prefill and for logits.
  const int64_t budget = options.cache_bytes > 0
                             ? options.cache_bytes
                             : (available_bytes(model_.device()) + held_bytes()) / 5 * 4;
  const CacheCapacity capacity = agree_on_capacity(model_, prompts, options, budget);
  if (!decoder_ || !decoder_->capacity().covers(capacity) || held_bytes() > budget) {
    release();
    decoder_ = std::make_unique<Decoder>(model_, capacity);
  }
  return capacity;
}

std::vector<Reply> Sampler::generate(const std::vector<Prompt>& prompts,
                                     const SamplingOptions& options, const Watcher& watcher) {
  validate(model_, prompts, options);
  stats_ = {};
  if (prompts.empty()) {
    return {};
  }
  // Scheduling follows the plan, not a larger cache left by an earlier call, so that it repeats.
  const CacheCapacity capacity = prepare_decoder(prompts, options);
  Batcher batcher(model_, *decoder_, governor_, capacity, options);
  Scheduler& scheduler = batcher.scheduler();
  for (int64_t index = 0; index < std::ssize(prompts); ++index) {
    scheduler.add(prompts[index], options, options.first_prompt + index);
  }
  for (Course course = Course::kGoOn; course == Course::kGoOn && !scheduler.finished();) {
    course = agree_on_course(model_.mesh(), watcher);
    if (course == Course::kStop) {
      throw Interrupted();
    }
    if (course == Course::kSetAside) {
      batcher.settle();
    } else {
      const bool has_run = batcher.advance();
      TORCH_CHECK(has_run, "the sampler has nothing that it can run");
    }
    for (const int64_t prompt : scheduler.take_finished_jobs()) {
      if (watcher.on_group) {
        watcher.on_group(prompt, replies_of(scheduler.jobs().at(prompt)));
      }
    }
  }
  stats_ = batcher.stats();
  std::vector<Reply> replies;
  for (auto& [id, job] : scheduler.jobs()) {
    for (Sequence& member : job.members) {
      replies.push_back(std::move(member.reply));
    }
  }
  return replies;
}

void Sampler::make_room_for_training() {
  if (held_bytes() > available_bytes(model_.device()) / 4) {
    release();
  }
}

void Sampler::release() {
  decoder_.reset();
  release_cached_memory(model_.device());
}

}  // namespace inphase
