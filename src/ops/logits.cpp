#include "ops/logits.h"

#include <cmath>
#include <limits>

#include "core/error.h"
#include "ops/cpu/ops.h"
#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

[[maybe_unused]] bool use_logit_kernels(const Tensor& logits) {
  return use_kernel("log-probability", logits, logits.size(1) % 8 == 0,
                    "a vocabulary size that is a multiple of 8");
}

Tensor scale_logits(const Tensor& logits, Distribution distribution) {
  const float factor = distribution.inverse_temperature();
  return factor == 1.0F ? widen(logits) : widen(logits) * factor;
}

Tensor find_cutoffs(const Tensor& logits, Distribution distribution) {
  if (!distribution.is_filtered()) {
    return {};
  }
  const int64_t vocabulary = logits.size(1);
  const int64_t top_k =
      distribution.top_k > 0 ? std::min(distribution.top_k, vocabulary) : vocabulary;
  const Tensor sorted = std::get<0>(widen(logits).topk(top_k, 1));
  Tensor cutoffs = sorted.select(1, top_k - 1);
  if (distribution.top_p == 1.0F) {
    return cutoffs;
  }
  const Tensor log_total = scale_logits(logits, distribution)
                               .masked_fill(logits < cutoffs.unsqueeze(1), -kInfinity)
                               .logsumexp(1, /*keepdim=*/true);
  const Tensor mass = (scale_logits(sorted, distribution) - log_total).exp().cumsum(1, at::kDouble);
  const Tensor last = (mass < distribution.top_p).sum(1, /*keepdim=*/true).clamp_max(top_k - 1);
  return sorted.gather(1, last).squeeze(1);
}

Tensor as_column_index(const Tensor& targets) {
  return targets.to(at::kLong).unsqueeze(1);
}

/// The scaled logits, with minus infinity for the tokens that the filter drops.
Tensor keep_tokens(const Tensor& scaled, const Tensor& logits, const Tensor& cutoffs,
                   const Tensor& targets = {}) {
  if (!cutoffs.defined()) {
    return scaled;
  }
  const Tensor dropped = logits < cutoffs.unsqueeze(1);
  if (targets.defined()) {
    dropped.scatter_(1, as_column_index(targets), false);
  }
  return scaled.masked_fill(dropped, -kInfinity);
}

}  // namespace

void Distribution::validate() const {
  require(std::isfinite(temperature) && temperature >= 0, "temperature must be 0 or more, but is ",
          temperature);
  require(top_p > 0 && top_p <= 1, "top_p must be above 0 and at most 1, but is ", top_p);
  require(top_k >= 0, "top_k must be 0 (off) or more, but is ", top_k);
}

TokenScores score_tokens(const Tensor& logits, const Tensor& targets, Distribution distribution) {
  if (distribution.is_filtered() && !distribution.keeps_target) {
    distribution.keeps_target = true;
    TokenScores scores = score_tokens(logits, targets, distribution);
    const Tensor of_targets = widen(logits.gather(1, as_column_index(targets)).squeeze(1));
    scores.logprobs.masked_fill_(of_targets < scores.cutoffs, -kInfinity);
    return scores;
  }
  if constexpr (kCudaBuilt) {
    if (use_logit_kernels(logits)) {
      return cuda::score_tokens(logits, targets, distribution);
    }
  }
  if (cpu::takes(logits)) {
    return cpu::score_tokens(logits, targets, distribution);
  }
  const Tensor scaled = scale_logits(logits, distribution);
  TokenScores scores;
  scores.cutoffs = find_cutoffs(logits, distribution);
  scores.log_sum_all = scaled.logsumexp(1);
  scores.log_sum_kept = scores.cutoffs.defined()
                            ? keep_tokens(scaled, logits, scores.cutoffs, targets).logsumexp(1)
                            : scores.log_sum_all;
  scores.logprobs = scaled.gather(1, as_column_index(targets)).squeeze(1) - scores.log_sum_kept;
  const Tensor all_logprobs = scaled - scores.log_sum_all.unsqueeze(1);
  scores.entropy = -all_logprobs.exp().mul_(all_logprobs).sum(1);
  return scores;
}

void replace_logits_by_gradient(const Tensor& logits, const Tensor& targets,
                                Distribution distribution, const TokenScores& scores,
                                const Tensor& d_logprobs, const Tensor& d_entropy) {
  if constexpr (kCudaBuilt) {
    if (use_logit_kernels(logits)) {
      cuda::replace_logits_by_gradient(logits, targets, distribution, scores, d_logprobs,
                                       d_entropy);
      return;
    }
  }
  if (cpu::takes(logits)) {
    cpu::replace_logits_by_gradient(logits, targets, distribution, scores, d_logprobs, d_entropy);
    return;
  }
  const float factor = distribution.inverse_temperature();
  const Tensor scaled = scale_logits(logits, distribution);
  const Tensor pull = (d_logprobs * factor).unsqueeze(1);
  const Tensor kept = keep_tokens(scaled, logits, scores.cutoffs, targets);
  const Tensor grad = (kept - scores.log_sum_kept.unsqueeze(1)).exp_().mul_(-pull);
  const Tensor columns = as_column_index(targets);
  grad.scatter_add_(1, columns.clamp_min(0), (pull * (columns >= 0)).to(grad.scalar_type()));
  if (d_entropy.defined()) {
    const Tensor all_logprobs = scaled - scores.log_sum_all.unsqueeze(1);
    grad.sub_(all_logprobs.exp() * (all_logprobs + scores.entropy.unsqueeze(1)) *
              (d_entropy * factor).unsqueeze(1));
  }
  logits.copy_(grad);
}

LogitGradScales score_and_write_logit_grads(const Tensor& logits, const Tensor& targets,
                                            Distribution distribution) {
  if constexpr (kCudaBuilt) {
    if (use_logit_kernels(logits)) {
      return cuda::score_and_write_logit_grads(logits, targets, distribution);
    }
  }
  const TokenScores scores = score_tokens(logits, targets, distribution);
  const Tensor ones = at::ones_like(scores.logprobs);
  replace_logits_by_gradient(logits, targets, distribution, scores, ones, {});
  return {scores, ones};
}

SampledTokens sample_tokens(const Tensor& logits, const Tensor& uniforms,
                            Distribution distribution) {
  if constexpr (kCudaBuilt) {
    if (use_logit_kernels(logits)) {
      return cuda::sample_tokens(logits, uniforms, distribution);
    }
  }
  if (cpu::takes(logits)) {
    return cpu::sample_tokens(logits, uniforms, distribution);
  }
  const Tensor kept =
      keep_tokens(scale_logits(logits, distribution), logits, find_cutoffs(logits, distribution));
  const Tensor logprobs = kept - kept.logsumexp(1, /*keepdim=*/true);
  Tensor tokens;
  if (distribution.is_greedy()) {
    tokens = logits.argmax(1, /*keepdim=*/true);
  } else {
    const int64_t last = logits.size(1) - 1;
    const Tensor mass = logprobs.exp().cumsum(1, at::kDouble);
    const Tensor goal = mass.narrow(1, last, 1) * uniforms.unsqueeze(1);
    tokens = at::searchsorted(mass, goal, /*out_int32=*/false, /*right=*/true).clamp_max(last);
  }
  return {tokens.squeeze(1).to(at::kInt), logprobs.gather(1, tokens).squeeze(1)};
}

}  // namespace inphase::ops
