#include "sample/drafts.h"

#include "core/device.h"
#include "sample/cached_pass.h"

namespace inphase {
namespace {

constexpr int64_t kLongestContext = NgramIndex::kContextLengths.back();

}  // namespace

void count_ngrams(Job& job) {
  const Tokens& prompt = job.prompt.tokens;
  if (!job.ngrams) {
    job.ngrams.emplace().add(prompt);
    const int64_t context = std::min(std::ssize(prompt), kLongestContext);
    for (size_t index = 0; job.prompt.earlier && index < job.prompt.earlier->tokens.size();
         ++index) {
      Tokens text = job.prompt.earlier->tokens[index];
      text.insert(text.begin(), prompt.end() - context, prompt.end());
      job.ngrams->add(text, context);
    }
  }
  for (Sequence& member : job.members) {
    const int64_t length = std::ssize(member.reply.tokens);
    const int64_t first = std::ssize(prompt) + std::exchange(member.counted, length);
    const int64_t context = std::min(first, kLongestContext);
    job.ngrams->add(member.tokens(first - context, std::ssize(prompt) + length), context);
  }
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
