#include "sample/service.h"

#include <chrono>

#include "core/device.h"
#include "layers/unpacking.h"
#include "sample/speculation.h"

namespace inphase {
namespace {

// The prefix cache grows to fill whatever it is given, and a host's memory has other users.
constexpr int64_t kHostCacheBytes = int64_t{4} << 30;

CacheCapacity capacity_for(const Model& model, int64_t context, const SamplingOptions& options) {
  const int64_t reserved = unpacking_bytes(model.parameters(), /*with_backward=*/false);
  int64_t budget = std::max<int64_t>(available_bytes(model.device()) - reserved, 0) / 5 * 4;
  if (model.device().is_cpu()) {
    budget = std::min(budget, kHostCacheBytes);
  }
  return plan_service_capacity(model.cache_layout(), context, options,
                               options.cache_bytes > 0 ? options.cache_bytes : budget);
}

SamplingOptions with_adapters(const Model& model, SamplingOptions options,
                              const AdapterSlots& adapters) {
  options.adapters = model.lora().by_row ? &adapters : nullptr;
  return settle_speculation(model, std::move(options));
}

}  // namespace

Service::Service(const Model& model, int64_t context, const SamplingOptions& options,
                 int64_t most_adapters)
    : model_(model),
      context_(context),
      adapters_(model, most_adapters),
      decoder_(model, capacity_for(model, context, settle_speculation(model, options))),
      batcher_(model, decoder_, tuner_, decoder_.capacity(),
               with_adapters(model, options, adapters_)) {}

std::optional<int64_t> Service::submit(Prompt prompt, const SamplingOptions& options,
                                       const std::shared_ptr<const FixedAdapter>& adapter) {
  options.distribution.validate();
  check_prompt(model_, prompt, 0, options);
  const int64_t length = std::ssize(prompt.tokens) + options.reply_limit(prompt);
  require(options.group_size == 1, "a request has one reply");
  require(length - 1 <= context_, length, " tokens exceed the context length of ", context_);
  if (adapter) {
    const std::optional<int32_t> slot = adapters_.acquire(adapter, [&] { decoder_.drop_graphs(); });
    if (!slot) {
      return std::nullopt;
    }
    prompt.adapter_slot = *slot;
    prompt.adapter_id = adapter->id;
  }
  const int64_t id = batcher_.scheduler().add(std::move(prompt), options, 0).id;
  reported_[id] = 0;
  return id;
}

void Service::cancel(int64_t id) {
  if (reported_.erase(id) > 0) {
    if (const int32_t slot = batcher_.scheduler().jobs().at(id).prompt.adapter_slot; slot >= 0) {
      adapters_.release(slot);
    }
    batcher_.scheduler().remove(id);
  }
}

std::vector<Progress> Service::run(double seconds, bool only_begun) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (batcher_.advance(only_begun) && std::chrono::steady_clock::now() < end) {
  }
  batcher_.settle();

  std::vector<Progress> news;
  for (auto& [id, job] : batcher_.scheduler().jobs()) {
    const Reply& whole = job.members.front().reply;
    const int64_t first = std::exchange(reported_.at(id), std::ssize(whole.tokens));
    if (first == std::ssize(whole.tokens)) {
      continue;
    }
    Reply part = {.tokens = {whole.tokens.begin() + first, whole.tokens.end()},
                  .logprobs = {whole.logprobs.begin() + first, whole.logprobs.end()},
                  .truncated = whole.truncated,
                  .ended = whole.ended,
                  .drafted = whole.drafted,
                  .accepted = whole.accepted,
                  .failure = whole.failure};
    news.push_back({id, std::move(part), job.reused_tokens,
                    first == 0 ? job.prompt_logprobs : std::vector<float>(),
                    std::exchange(job.members.front().alternatives, {}),
                    std::exchange(job.prompt_alternatives, {})});
  }
  for (const int64_t id : batcher_.scheduler().take_finished_jobs()) {
    cancel(id);
  }
  return news;
}

void Service::retract() {
  Scheduler& scheduler = batcher_.scheduler();
  while (!scheduler.running().empty()) {
    scheduler.preempt(*scheduler.running().back());
  }
}

}  // namespace inphase
