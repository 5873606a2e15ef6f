#include "sample/steering.h"

#include <cmath>

#include "core/device.h"
#include "ops/token_masks.h"

namespace inphase {
namespace {

ops::TokenMasks grammar_masks(const std::vector<Sequence*>& sequences, int64_t rows) {
  const Grammars* grammars = nullptr;
  std::vector<Grammars::Move> moves;
  std::vector<int64_t> of_rows(rows, -1);
  for (size_t row = 0; row < sequences.size(); ++row) {
    Sequence& sequence = *sequences[row];
    if (sequence.job->prompt.grammar.empty()) {
      continue;
    }
    if (!sequence.matcher.state) {
      sequence.matcher.grammar = sequence.job->prompt.grammar;
    }
    grammars = sequence.job->grammars.get();
    const Tokens& reply = sequence.reply.tokens;
    of_rows[row] = std::ssize(moves);
    moves.push_back({&sequence.matcher, {reply.begin() + sequence.matched, reply.end()}});
    sequence.matched = std::ssize(reply);
  }
  if (grammars == nullptr) {
    return {};
  }
  const Tensor bits = grammars->advance(moves);
  for (Sequence* sequence : sequences) {
    sequence->reply.failure = sequence->matcher.failure;
  }
  return {bits, at::tensor(at::ArrayRef(of_rows))};
}

/// Brings the counts of a sequence's tokens up to date. They include each token with a bias.
void count_occurrences(Sequence& sequence) {
  const Steering& steering = *sequence.job->steering;
  if (sequence.occurrences.empty()) {
    for (const auto& [token, bias] : steering.logit_bias) {
      sequence.occurrences[token].bias = bias;
    }
    if (steering.repetition_penalty != 1) {
      for (const int32_t token : sequence.job->prompt.tokens) {
        sequence.occurrences[token].is_in_prompt = true;
      }
    }
  }
  const Tokens& reply = sequence.reply.tokens;
  for (; steering.has_penalties() && sequence.penalised < std::ssize(reply); ++sequence.penalised) {
    ++sequence.occurrences[reply[sequence.penalised]].in_reply;
  }
}

void apply_penalties_and_biases(const Tensor& logits, const std::vector<Sequence*>& sequences) {
  std::vector<int64_t> places;
  std::vector<float> changes;  // for each place: a divisor, and then a term
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    const Steering* steering = sequences[row]->job->steering.get();
    if (steering == nullptr) {
      continue;
    }
    count_occurrences(*sequences[row]);
    for (const auto& [token, seen] : sequences[row]->occurrences) {
      const float penalty = steering->frequency_penalty * static_cast<float>(seen.in_reply) +
                            (seen.in_reply > 0 ? steering->presence_penalty : 0);
      places.push_back(row * logits.size(1) + token);
      changes.push_back(seen.is_in_prompt || seen.in_reply > 0 ? steering->repetition_penalty : 1);
      changes.push_back(seen.bias - penalty);
    }
  }
  if (places.empty()) {
    return;
  }
  const Tensor indices = upload(places, logits.device());
  const Tensors change = upload(changes, logits.device()).view({-1, 2}).unbind(1);
  const Tensor before = widen(logits.view(-1).index_select(0, indices));
  const Tensor after = at::where(before > 0, before / change[0], before * change[0]) + change[1];
  logits.view(-1).index_copy_(0, indices, after.to(logits.scalar_type()));
}

/// Bans the tokens that are less than `min_p` times as likely as the likeliest.
void apply_min_p(const Tensor& logits, const std::vector<Sequence*>& sequences) {
  std::vector<float> gaps(logits.size(0), INFINITY);
  bool has_any = false;
  for (size_t row = 0; row < sequences.size(); ++row) {
    const Job& job = *sequences[row]->job;
    if (job.steering && job.steering->min_p > 0 && !job.distribution.is_greedy()) {
      gaps[row] = -job.distribution.temperature * std::log(job.steering->min_p);
      has_any = true;
    }
  }
  if (has_any) {
    const Tensor least = widen(logits.amax(1)) - upload(gaps, logits.device());
    logits.masked_fill_(logits < least.unsqueeze(1), ops::kBannedLogit);
  }
}

/// The tokens that the distribution cannot draw are left out.
std::vector<Alternatives> alternatives_in(const Tensor& logits, ops::Distribution distribution,
                                          int64_t count) {
  const auto [largest, tokens] = logits.topk(std::min(count, logits.size(1)), 1);
  const ops::TokenScores scores =
      ops::score_tokens(logits, tokens.select(1, 0).to(at::kInt), distribution);
  const Tensor top = widen(largest);
  const Tensor logprobs = (top - top.narrow(1, 0, 1)) * distribution.inverse_temperature() +
                          scores.logprobs.unsqueeze(1);
  logprobs.masked_fill_(top <= ops::kBannedLogit, -INFINITY);
  if (scores.cutoffs.defined()) {
    logprobs.masked_fill_(top < scores.cutoffs.unsqueeze(1), -INFINITY);
  }
  const Tensor host_tokens = tokens.to(at::kCPU, at::kInt);
  const Tensor host_logprobs = logprobs.to(at::kCPU, at::kFloat);
  const auto ids = host_tokens.accessor<int32_t, 2>();
  const auto values = host_logprobs.accessor<float, 2>();
  std::vector<Alternatives> all(logits.size(0));
  for (int64_t row = 0; row < ids.size(0); ++row) {
    for (int64_t place = 0; place < ids.size(1) && std::isfinite(values[row][place]); ++place) {
      all[row].emplace_back(ids[row][place], values[row][place]);
    }
  }
  return all;
}

void record_alternatives(const Tensor& logits, const std::vector<Sequence*>& sequences) {
  for (int64_t begin = 0, end = 0; begin < std::ssize(sequences); begin = end) {
    const ops::Distribution distribution = sequences[begin]->job->distribution;
    int64_t most = 0;
    for (; end < std::ssize(sequences) && sequences[end]->job->distribution == distribution;
         ++end) {
      most = std::max(most, sequences[end]->job->top_logprobs());
    }
    if (most == 0) {
      continue;
    }
    std::vector<Alternatives> found =
        alternatives_in(logits.slice(0, begin, end), distribution, most);
    for (int64_t row = begin; row < end; ++row) {
      if (const int64_t wanted = sequences[row]->job->top_logprobs(); wanted > 0) {
        Alternatives& own = found[row - begin];
        own.resize(std::min(std::ssize(own), wanted));
        sequences[row]->alternatives.push_back(std::move(own));
      }
    }
  }
}

}  // namespace

ops::SampledTokens draw_steered(const Model& model, const Tensor& hidden, const Tensor& uniforms,
                                const std::vector<Sequence*>& sequences) {
  if (!hidden.defined()) {
    grammar_masks(sequences, std::ssize(sequences));
    return {};
  }
  // A GPU is still at work on the logits while the host finds the masks.
  const Tensor logits = model.head().logits(hidden).contiguous();
  apply_penalties_and_biases(logits, sequences);
  grammar_masks(sequences, logits.size(0)).apply(logits);
  apply_min_p(logits, sequences);
  record_alternatives(logits, sequences);
  return RowDistributions(sequences).draw_from(logits, uniforms, model.numerics());
}

std::vector<Alternatives> likeliest_tokens(const Model& model, const Tensor& hidden,
                                           int64_t count) {
  constexpr int64_t kRowsAtOnce = 128;
  std::vector<Alternatives> all;
  for (const Tensor& part : hidden.split(kRowsAtOnce)) {
    std::ranges::move(alternatives_in(model.head().logits(part), {}, count),
                      std::back_inserter(all));
  }
  return all;
}

}  // namespace inphase
