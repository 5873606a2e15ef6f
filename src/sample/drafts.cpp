#include "sample/drafts.h"

#include "core/device.h"
#include "sample/cached_pass.h"

namespace inphase {
namespace {

constexpr int64_t kShortestMatch = 2;
constexpr int64_t kLongestMatch = 8;

}  // namespace

Tokens look_up_draft(const Tokens& history, int64_t count) {
  int64_t longest = kShortestMatch - 1;
  int64_t source = 0;
  for (int64_t end = std::ssize(history) - 1; end > longest && longest < kLongestMatch; --end) {
    const auto earlier = std::make_reverse_iterator(history.begin() + end);
    const auto stop = earlier + std::min(end, kLongestMatch);
    if (const int64_t length = std::mismatch(earlier, stop, history.rbegin()).first - earlier;
        length > longest) {
      longest = length;
      source = end;
    }
  }
  Tokens draft;
  // What runs past the history's end goes round again, as a repetition would.
  for (int64_t index = 0; source > 0 && index < count; ++index) {
    draft.push_back(history[source + index % (std::ssize(history) - source)]);
  }
  return draft;
}

void predict_drafts(const Model& model, const Cache& cache, const std::vector<Sequence*>& sequences,
                    std::vector<Tokens>& drafts) {
  const at::Device device = model.device();
  const Predictor& predictor = *model.predictor();
  std::vector<int64_t> active(sequences.size());
  std::iota(active.begin(), active.end(), 0);
  std::vector<int64_t> slots(sequences.size());
  std::ranges::transform(sequences, slots.begin(), &Sequence::slot);
  const Tensor hidden = predictor.latest_outputs(cache).index_select(0, upload(slots, device));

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
      x = predictor.forward(x, model.embedding().embed(batch.tokens), batch, &cache);
      hidden.index_copy_(0, rows, x);
    }
    const Tensor likeliest = model.head().logits(x).argmax(1).to(at::kCPU, at::kInt);
    for (size_t row = 0; row < active.size(); ++row) {
      drafts[active[row]][depth] = likeliest.const_data_ptr<int32_t>()[row];
    }
  }
}

}  // namespace inphase
