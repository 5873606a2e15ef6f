#include "sample/scheduler.h"

#include <algorithm>

#include "kernels/chunk.h"

namespace inphase {

using kernels::kPageTokens;

Scheduler::Scheduler(CacheCapacity capacity, bool has_state)
    : seats_(capacity.slots),
      slots_(capacity.slots + capacity.prefix_slots),
      pages_(capacity.pages),
      prefixes_(slots_, pages_, has_state) {}

Job& Scheduler::add(Prompt prompt, const SamplingOptions& options, int64_t place) {
  const int64_t id = next_job_++;
  Job& job = jobs_[id] = {id,
                          std::move(prompt),
                          options.distribution,
                          options.stop_tokens,
                          options.stop_texts,
                          options.grammars,
                          options.steering};
  const std::vector<Reply> begun = std::exchange(job.prompt.begun, {});
  job.members.reserve(options.group_size);
  Siblings& fresh = waiting_.emplace_back();
  for (int64_t member = 0; member < options.group_size; ++member) {
    const RandomKey random = RandomKey(options.seed).with(place * options.group_size + member);
    Sequence& sequence =
        job.members.emplace_back(Sequence{&job, options.reply_limit(job.prompt), random});
    if (begun.empty() || begun[member].tokens.empty()) {
      fresh.push_back(&sequence);
    } else {
      sequence.reply = begun[member];
      sequence.issued = std::ssize(sequence.reply.tokens);
      waiting_.push_back({&sequence});
    }
    unfinished_ += sequence.reply.ended ? 0 : 1;
  }
  return job;
}

void Scheduler::remove(int64_t job) {
  for (Sequence& sequence : jobs_.at(job).members) {
    stop(sequence);
    unfinished_ -= sequence.reply.ended ? 0 : 1;
  }
  std::erase_if(waiting_, [&](const Siblings& group) {
    return group.empty() || group.front()->job->id == job;
  });
  std::erase(finished_jobs_, job);
  jobs_.erase(job);
}

/// Evicts cached prefixes as needed to free `count` items.
bool Scheduler::has_free(const Pool& pool, int64_t count) {
  while (pool.free_count() < count && prefixes_.evict()) {
  }
  return pool.free_count() >= count;
}

void Scheduler::take_prefix(Sequence& leader) {
  PrefixCache::Match match;
  // One token is always left for the prefill, which prepares the slot for decoding.
  const int64_t usable = std::min(leader.position() - 1, leader.job->next_row_to_score());
  if (keeps_prefixes() && usable > 0) {
    match = prefixes_.find(leader.tokens(0, usable), leader.job->prompt.images,
                           leader.job->prompt.adapter_id);
  }
  for (const int32_t page : match.pages) {
    leader.pages.push_back(pages_.share(page));
  }
  leader.prefix_slot = match.slot;
  leader.prefilled = std::ssize(match.pages) * kPageTokens;
}

int64_t Scheduler::members_that_fit(const Siblings& group) {
  // Reserve a page for each sequence that may grow, or it would soon preempt the new ones.
  const int64_t growing = std::ranges::count_if(running_, [](const Sequence* sequence) {
    return sequence->last_position() >= std::ssize(sequence->pages) * kPageTokens;
  });
  const Sequence& leader = *group.front();
  const int64_t reserved = leader.position() / kPageTokens - std::ssize(leader.pages) + growing;
  const int64_t seated = std::min(std::ssize(group), free_seats());
  has_free(pages_, reserved + seated);
  const int64_t members = std::min(seated, pages_.free_count() - reserved);
  // Splitting a group costs a second prefill, so that is done only to keep the device busy.
  const bool half_idle = 2 * free_seats() > seats_;
  return members == std::ssize(group) || half_idle ? members : 0;
}

void Scheduler::start(const Siblings& group) {
  Sequence& leader = *group.front();
  while (std::ssize(leader.pages) < leader.position() / kPageTokens) {
    leader.pages.push_back(pages_.acquire());
  }
  const std::vector<int32_t> full_pages = leader.pages;
  has_free(slots_, std::ssize(group));
  for (Sequence* sequence : group) {
    if (sequence != &leader) {
      for (const int32_t page : full_pages) {
        sequence->pages.push_back(pages_.share(page));
      }
    }
    sequence->pages.push_back(pages_.acquire());
    sequence->slot = slots_.acquire();
    sequence->lag = sequence->unread_by_head = 0;
    sequence->is_outdated = false;
    running_.push_back(sequence);
  }
  if (leader.issued == 0) {
    leader.job->reused_tokens = leader.prefilled;
  }
}

void Scheduler::stop(Sequence& sequence) {
  for (const int32_t page : std::exchange(sequence.pages, {})) {
    pages_.release(page);
  }
  if (sequence.slot >= 0) {
    slots_.release(std::exchange(sequence.slot, -1));
    std::erase(running_, &sequence);
  }
}

std::vector<Siblings> Scheduler::admit(bool only_begun) {
  std::vector<Siblings> admitted;
  // Even a small prefill stalls decoding, so wait until several slots are free.
  if (free_seats() < seats_ / 16) {
    return admitted;
  }
  while (!waiting_.empty()) {
    Siblings& group = waiting_.front();
    std::erase_if(group, [](const Sequence* sequence) { return sequence->reply.ended; });
    if (group.empty()) {
      waiting_.pop_front();
      continue;
    }
    if (free_seats() == 0 || (only_begun && group.front()->issued == 0)) {
      break;
    }
    take_prefix(*group.front());
    const int64_t members = members_that_fit(group);
    if (members <= 0) {
      stop(*group.front());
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
    } else if (has_free(pages_, 1)) {
      sequence.pages.push_back(pages_.acquire());
    } else {
      preempt(*running_.back());
      ++preemptions_;
    }
  }
  return running_;
}

void Scheduler::preempt(Sequence& sequence) {
  stop(sequence);
  // Started sequences go first, so that they can finish while new ones are held back.
  const auto has_begun = [](const Siblings& group) {
    return group.empty() || group.front()->issued > 0;
  };
  waiting_.insert(
      sequence.issued > 0 ? waiting_.begin() : std::ranges::find_if_not(waiting_, has_begun),
      {&sequence});
}

void Scheduler::step_launched() {
  // The stream runs in order, so a sequence's memory can be reused once its last step is queued.
  for (Sequence* sequence : std::vector(running_)) {
    ++sequence->unread_by_head;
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
  Job& job = *sequence.job;
  reply.tokens.push_back(token);
  reply.logprobs.push_back(logprob);
  const bool stopped = std::ranges::find(job.stop_tokens, token) != job.stop_tokens.end() ||
                       (job.stop_texts && job.stop_texts->ends(reply.tokens)) ||
                       !reply.failure.empty();
  if (stopped || std::ssize(reply.tokens) == sequence.limit) {
    reply.truncated = !stopped;
    reply.ended = true;
    --unfinished_;
    stop(sequence);
    if (job.has_ended()) {
      finished_jobs_.push_back(job.id);
      job.ngrams.reset();
    }
  }
}

void Scheduler::remember(Sequence& sequence, int64_t length, Copies& copies) {
  if (sequence.is_outdated || length == 0) {
    return;
  }
  // Keep the prompt's entry, since the next turn may tokenise the reply differently.
  const bool is_in_reply = length >= sequence.prompt_length();
  if (is_in_reply) {
    prefixes_.remove(sequence.latest_prefix);
  }
  const auto pages = std::span(sequence.pages).first(length / kPageTokens);
  const Prompt& prompt = sequence.job->prompt;
  const auto added = prefixes_.add(sequence.tokens(0, length), images_before(prompt.images, length),
                                   prompt.adapter_id, pages, prompt.episode,
                                   /*supersedes=*/!is_in_reply);
  if (!added) {
    return;
  }
  sequence.latest_prefix = is_in_reply ? added->entry : -1;
  // The slot may already be a destination in `copies`, for an entry that has since been evicted.
  if (const auto earlier = std::ranges::find(copies.to, added->slot); earlier != copies.to.end()) {
    copies.from[earlier - copies.to.begin()] = sequence.slot;
  } else {
    copies.from.push_back(sequence.slot);
    copies.to.push_back(added->slot);
  }
}

void Scheduler::forget_prefixes() {
  while (prefixes_.evict()) {
  }
  for (Sequence* sequence : running_) {
    sequence->is_outdated = true;
  }
}

}  // namespace inphase
