#include "sample/sampler.h"

#include "core/device.h"
#include "core/error.h"

namespace inphase {
namespace {

// Positions and page numbers are 32-bit, and this leaves them ample room.
constexpr int64_t kMaxNewTokens = int64_t{1} << 24;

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
    const int64_t limit = options.reply_limit(prompts[index]);
    require(limit > 0 && limit <= kMaxNewTokens, "max_new_tokens must be from 1 to ", kMaxNewTokens,
            ", but is ", limit);
    require(!prompts[index].tokens.empty(), "prompt ", index, " is empty; it needs a token");
    model.check_tokens(prompts[index].tokens, "prompt", index);
    for (const Reply& reply : prompts[index].begun) {
      require(std::ssize(prompts[index].begun) == options.group_size &&
                  (reply.ended || std::ssize(reply.tokens) < limit),
              "the begun replies to prompt ", index, " do not fit its group or its limit");
      model.check_tokens(reply.tokens, "a reply to prompt", index);
    }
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
  const at::NoGradGuard no_grad;
  // Scheduling follows the plan, not a larger cache left by an earlier call, so that it repeats.
  const CacheCapacity capacity = prepare_decoder(prompts, options);
  Scheduler scheduler(prompts, options, capacity);

  // A GPU is kept one step ahead of the host, at the price of one wasted token after a stop token.
  const size_t steps_ahead = model_.device().is_cuda() ? 1 : 0;
  std::deque<Step> in_flight;
  const auto take_results = [&](size_t steps_left) {
    for (; in_flight.size() > steps_left; in_flight.pop_front()) {
      in_flight.front().report_to(scheduler);
    }
    for (const int64_t prompt : scheduler.take_finished_prompts()) {
      if (watcher.on_group) {
        watcher.on_group(prompt, scheduler.replies_to(prompt));
      }
    }
  };
  while (!scheduler.finished()) {
    const Course course = agree_on_course(model_.mesh(), watcher);
    if (course == Course::kStop) {
      throw Interrupted();
    }
    if (course == Course::kSetAside) {
      take_results(0);
      break;
    }
    if (const std::vector<Siblings> admitted = scheduler.admit(); !admitted.empty()) {
      stats_.prefill_tokens += decoder_->prefill(admitted, options);
    }
    std::vector<Sequence*> sequences = scheduler.plan_step();
    const bool launching = !sequences.empty();
    TORCH_CHECK(launching || !in_flight.empty(), "the sampler has nothing that it can run");
    if (launching) {
      in_flight.push_back(decoder_->launch(std::move(sequences), options));
      scheduler.step_launched();
      ++stats_.decode_steps;
    }
    take_results(launching ? steps_ahead : 0);
  }
  stats_.preemptions = scheduler.preemptions();
  stats_.cache_bytes = capacity.bytes(model_.cache_layout());
  return scheduler.take_replies();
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
