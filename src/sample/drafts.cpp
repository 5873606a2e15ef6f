#include "sample/drafts.h"

#include <set>

#include "core/device.h"
#include "sample/cached_pass.h"

namespace inphase {
namespace {

constexpr int64_t kLongestContext = NgramIndex::kContextLengths.back();
constexpr int64_t kBacklogPerCall = 1024;  // tokens

/// Counts a reply's tokens from `first` to `end`.
void count_reply(NgramIndex& ngrams, const Tokens& prompt, const Tokens& reply, int64_t first,
                 int64_t end) {
  const int64_t own = std::min(first, kLongestContext);
  Tokens text(prompt.end() - std::min(kLongestContext - own, std::ssize(prompt)), prompt.end());
  text.insert(text.end(), reply.begin() + first - own, reply.begin() + end);
  ngrams.add(text, std::ssize(text) - (end - first));
}

/// Counts up to `budget` more tokens of the prompt and its earlier replies, and returns how many.
int64_t count_given_texts(NgramIndex& ngrams, Job& job, int64_t budget) {
  const int64_t before = job.counted;
  const int64_t goal = before + budget;
  int64_t offset = std::ssize(job.prompt.tokens);
  job.counted = std::max(before, std::min(goal, offset));
  ngrams.add(std::span(job.prompt.tokens).first(std::min(goal, offset)), before);
  for (size_t index = 0; job.prompt.earlier && index < job.prompt.earlier->tokens.size(); ++index) {
    const Tokens& reply = job.prompt.earlier->tokens[index];
    if (const int64_t end = std::min(goal, offset + std::ssize(reply)); job.counted < end) {
      count_reply(ngrams, job.prompt.tokens, reply, std::exchange(job.counted, end) - offset,
                  end - offset);
    }
    offset += std::ssize(reply);
  }
  return job.counted - before;
}

}  // namespace

void count_ngrams(const std::vector<Sequence*>& sequences) {
  int64_t budget = kBacklogPerCall;
  std::set<const Job*> seen;
  for (const Sequence* sequence : sequences) {
    Job& job = *sequence->job;
    if (sequence->reply.ended || !seen.insert(&job).second) {
      continue;
    }
    NgramIndex& ngrams = job.ngrams ? *job.ngrams : job.ngrams.emplace();
    budget -= count_given_texts(ngrams, job, budget);
    for (Sequence& member : job.members) {
      // What one step adds is no backlog.
      const int64_t count =
          std::min(std::ssize(member.reply.tokens) - member.counted, budget + kLongestContext);
      if (count > 0) {
        count_reply(ngrams, job.prompt.tokens, member.reply.tokens, member.counted,
                    member.counted + count);
        member.counted += count;
        budget -= std::max<int64_t>(count - kLongestContext, 0);
      }
    }
  }
}

void rehearse_drafts(const std::vector<Sequence*>& sequences, int64_t draft_tokens) {
  for (Sequence* sequence : sequences) {
    const Tokens& reply = sequence->reply.tokens;
    const std::optional<NgramIndex>& ngrams = sequence->job->ngrams;
    if (ngrams && sequence->counted < std::ssize(reply)) {
      const int64_t end = sequence->prompt_length() + std::ssize(reply) - 1;
      const Tokens context = sequence->tokens(std::max<int64_t>(end - kLongestContext, 0), end);
      sequence->hits.note(sequence->hits.streak() < draft_tokens &&
                          ngrams->guess(context, 1) == Tokens{reply.back()});
    }
  }
  count_ngrams(sequences);
}

Tokens look_up_draft(const Sequence& sequence, int64_t count, bool has_head) {
  const int64_t end = sequence.position() + 1;
  Tokens draft;
  if (const std::optional<NgramIndex>& ngrams = sequence.job->ngrams) {
    draft = ngrams->guess(sequence.tokens(std::max<int64_t>(end - kLongestContext, 0), end), count,
                          has_head ? kLongestContext : 0);
  }
  if (has_head) {
    draft.resize(count, kLeftToHead);
  }
  return draft;
}

void predict_drafts(const Model& model, const Cache& cache, const DraftVocabulary& vocabulary,
                    const std::vector<Sequence*>& sequences, std::vector<Tokens>& drafts) {
  const at::Device device = model.device();
  const MtpHead& mtp_head = *model.mtp_head();
  std::vector<int64_t> active(sequences.size());
  std::iota(active.begin(), active.end(), 0);
  std::vector<int64_t> slots(sequences.size());
  std::ranges::transform(sequences, slots.begin(), &Sequence::slot);
  const Tensor hidden = mtp_head.latest_outputs(cache).index_select(0, upload(slots, device));

  for (int64_t depth = 0;; ++depth) {
    std::erase_if(active, [&](int64_t index) { return std::ssize(drafts[index]) <= depth; });
    if (active.empty()) {
      return;
    }
    const Tensor rows = upload(active, device);
    Tensor x = hidden.index_select(0, rows);
    if (depth > 0) {
      std::vector<ops::Span> spans;
      for (const int64_t index : active) {
        const Sequence& sequence = *sequences[index];
        spans.push_back(
            span_of(sequence, {&drafts[index][depth - 1], 1}, sequence.position() + depth - 1));
      }
      const ops::Batch batch = model.make_batch(spans);
      x = mtp_head.forward(x, model.embedding().embed(batch.tokens), batch, &cache);
      hidden.index_copy_(0, rows, x);
    }
    const Tensor likeliest = vocabulary.likeliest(x).cpu();
    for (size_t row = 0; row < active.size(); ++row) {
      if (int32_t& guess = drafts[active[row]][depth]; guess == kLeftToHead) {
        guess = likeliest.const_data_ptr<int32_t>()[row];
      }
    }
  }
}

}  // namespace inphase
