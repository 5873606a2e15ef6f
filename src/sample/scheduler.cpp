#include "sample/scheduler.h"

#include <algorithm>

#include "kernels/chunk.h"

namespace inphase {

using kernels::kPageTokens;

Scheduler::Scheduler(const std::vector<Prompt>& prompts, const SamplingOptions& options,
                     CacheCapacity capacity)
    : stop_tokens_(options.stop_tokens),
      group_size_(options.group_size),
      slots_(capacity.slots),
      pages_(capacity.pages) {
  sequences_.reserve(prompts.size() * options.group_size);
  for (const Prompt& prompt : prompts) {
    Siblings& fresh = waiting_.emplace_back();
    for (int64_t member = 0; member < options.group_size; ++member) {
      const RandomKey random =
          RandomKey(options.seed)
              .with(options.first_prompt * options.group_size + sequences_.size());
      Sequence& sequence =
          sequences_.emplace_back(Sequence{&prompt, options.reply_limit(prompt), random});
      if (prompt.begun.empty() || prompt.begun[member].tokens.empty()) {
        fresh.push_back(&sequence);
      } else {
        sequence.reply = prompt.begun[member];
        sequence.issued = std::ssize(sequence.reply.tokens);
        waiting_.push_back({&sequence});
      }
      unfinished_ += sequence.reply.ended ? 0 : 1;
    }
  }
}

int64_t Scheduler::members_that_fit(const Siblings& group) const {
  // A running sequence that may grow is left a page for it, or it would soon evict the newcomers.
  const int64_t growing = std::ranges::count_if(running_, [](const Sequence* sequence) {
    return sequence->last_position() >= std::ssize(sequence->pages) * kPageTokens;
  });
  const int64_t shared_pages = group.front()->position() / kPageTokens;
  const int64_t spare_pages = pages_.free_count() - shared_pages - growing;
  const int64_t members = std::min({std::ssize(group), slots_.free_count(), spare_pages});
  // Splitting a group costs a second prefill, so that is done only to keep the device busy.
  const bool half_idle = 2 * slots_.free_count() > slots_.size();
  return members == std::ssize(group) || half_idle ? members : 0;
}

void Scheduler::start(const Siblings& group) {
  const int64_t shared_pages = group.front()->position() / kPageTokens;
  for (Sequence* sequence : group) {
    sequence->slot = slots_.acquire();
    for (int64_t page = 0; page < shared_pages; ++page) {
      sequence->pages.push_back(
          sequence == group.front() ? pages_.acquire() : pages_.share(group.front()->pages[page]));
    }
    sequence->pages.push_back(pages_.acquire());
    running_.push_back(sequence);
  }
}

void Scheduler::stop(Sequence& sequence) {
  if (sequence.slot < 0) {
    return;
  }
  slots_.release(std::exchange(sequence.slot, -1));
  for (const int32_t page : std::exchange(sequence.pages, {})) {
    pages_.release(page);
  }
  std::erase(running_, &sequence);
}

std::vector<Siblings> Scheduler::admit() {
  std::vector<Siblings> admitted;
  // A prefill holds up decoding however small it is, so free slots are left to add up.
  if (slots_.free_count() < slots_.size() / 16) {
    return admitted;
  }
  while (!waiting_.empty()) {
    Siblings& group = waiting_.front();
    std::erase_if(group, [](const Sequence* sequence) { return sequence->reply.ended; });
    if (group.empty()) {
      waiting_.pop_front();
      continue;
    }
    const int64_t members = members_that_fit(group);
    if (members <= 0) {
      break;
    }
    start(admitted.emplace_back(group.begin(), group.begin() + members));
    group.erase(group.begin(), group.begin() + members);
  }
  return admitted;
}

std::vector<Sequence*> Scheduler::plan_step() {
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (sequence.position() < std::ssize(sequence.pages) * kPageTokens) {
      ++index;
    } else if (pages_.free_count() > 0) {
      sequence.pages.push_back(pages_.acquire());
    } else {
      Sequence* youngest = running_.back();
      stop(*youngest);
      waiting_.push_front({youngest});
      ++preemptions_;
    }
  }
  return running_;
}

void Scheduler::step_launched() {
  // The device works in order, so a sequence's memory can be handed on once its last step is
  // queued.
  for (Sequence* sequence : std::vector(running_)) {
    if (++sequence->issued == sequence->limit) {
      stop(*sequence);
    }
  }
}

void Scheduler::record(Sequence& sequence, int32_t token, float logprob) {
  if (sequence.reply.ended) {
    return;
  }
  Reply& reply = sequence.reply;
  reply.tokens.push_back(token);
  reply.logprobs.push_back(logprob);
  const bool stopped = std::ranges::find(stop_tokens_, token) != stop_tokens_.end();
  if (stopped || std::ssize(reply.tokens) == sequence.limit) {
    reply.truncated = !stopped;
    reply.ended = true;
    --unfinished_;
    stop(sequence);
    const int64_t prompt = (&sequence - sequences_.data()) / group_size_;
    const auto group = std::span(sequences_).subspan(prompt * group_size_, group_size_);
    if (std::ranges::all_of(group, &Reply::ended, &Sequence::reply)) {
      finished_prompts_.push_back(prompt);
    }
  }
}

std::vector<Reply> Scheduler::replies_to(int64_t prompt) const {
  std::vector<Reply> replies;
  replies.reserve(group_size_);
  for (int64_t member = 0; member < group_size_; ++member) {
    replies.push_back(sequences_[prompt * group_size_ + member].reply);
  }
  return replies;
}

std::vector<Reply> Scheduler::take_replies() {
  std::vector<Reply> replies;
  replies.reserve(sequences_.size());
  for (Sequence& sequence : sequences_) {
    replies.push_back(std::move(sequence.reply));
  }
  return replies;
}

}  // namespace inphase
