#include "sample/draft_vocabulary.h"

#include <numeric>

#include "core/device.h"
#include "ops/gemm.h"

namespace inphase {
namespace {

constexpr int64_t kStepsBetweenChoices = 256;

}  // namespace

void DraftVocabulary::follow(const std::vector<Sequence*>& sequences) {
  const int64_t vocabulary = model_.config().vocab_size;
  if (vocabulary <= 2 * kTokens || steps_++ % kStepsBetweenChoices != 0) {
    return;
  }
  last_seen_.resize(vocabulary, -1);
  for (const Sequence* sequence : sequences) {
    for (const int32_t token : sequence->tokens(0, sequence->position() + 1)) {
      last_seen_[token] = steps_;
    }
  }
  Tokens ids(vocabulary);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::nth_element(ids, ids.begin() + kTokens, {},
                           [&](int32_t id) { return std::pair(-last_seen_[id], id); });
  ids.resize(kTokens);

  // CUDA graphs capture both tensors' addresses, so they are updated in place.
  const Tensor whole = model_.head().weight().value();
  if (!ids_.defined()) {
    ids_ = at::empty({kTokens}, whole.options().dtype(at::kInt));
    weight_ = at::empty({kTokens, whole.size(1)}, whole.options());
  }
  ids_.copy_(upload(ids, model_.device()));
  at::index_select_out(weight_, whole, 0, ids_);
}

Tensor DraftVocabulary::likeliest(const Tensor& hidden) const {
  const Tensor logits = ids_.defined() ? ops::project(hidden, weight_, {}, model_.numerics())
                                       : model_.head().logits(hidden);
  const Tensor best = ops::sample_tokens(logits, {}, {.temperature = 0}).tokens;
  return ids_.defined() ? ids_.gather(0, best) : best;
}

}  // namespace inphase
