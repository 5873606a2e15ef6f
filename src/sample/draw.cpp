#include "sample/draw.h"

namespace inphase {

RowDistributions::RowDistributions(const std::vector<Sequence*>& sequences) {
  for (const Sequence* sequence : sequences) {
    append(sequence->job->distribution, 1);
  }
}

ops::SampledTokens RowDistributions::draw_from(const Tensor& all_logits, const Tensor& uniforms,
                                               ops::Numerics numerics) const {
  Tensors all_tokens;
  Tensors all_logprobs;
  for (size_t index = 0; index < runs_.size(); ++index) {
    const auto [distribution, first] = runs_[index];
    const int64_t end = index + 1 < runs_.size() ? runs_[index + 1].first_row : all_logits.size(0);
    const Tensor logits = all_logits.slice(0, first, end);
    auto [tokens, logprobs] =
        ops::sample_tokens(logits, uniforms.slice(0, first, end), distribution);
    if (numerics == ops::Numerics::kExact) {
      logprobs = ops::score_tokens(logits, tokens, distribution).logprobs;  // the trainer's kernel
    }
    if (runs_.size() == 1) {
      return {tokens, logprobs};
    }
    all_tokens.push_back(tokens);
    all_logprobs.push_back(logprobs);
  }
  return {at::cat(all_tokens), at::cat(all_logprobs)};
}

void sort_by_distribution(std::vector<Sequence*>& sequences) {
  std::ranges::stable_sort(sequences, {}, [](const Sequence* sequence) {
    const ops::Distribution& own = sequence->job->distribution;
    return std::tuple(own.temperature, own.top_p, own.top_k);
  });
}

}  // namespace inphase
