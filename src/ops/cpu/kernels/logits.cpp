#include "ops/cpu/kernels/simd.h"

namespace inphase::ops::cpu {
namespace {

// Sums over the vocabulary use float32 within blocks of this many tokens, and float64 across them.
constexpr int64_t kStretch = 16 * kLanes;

// A finite stand-in for minus infinity: its exponential is zero, and it times zero is not NaN.
constexpr float kLeastExponent = -1000;

/// The sum of `term(columns)` over the tokens [first, end).
template <typename Term>
double sum_over(int64_t first, int64_t end, const Term& term) {
  double total = 0;
  for (; first < end; first += kStretch) {
    Vec sum = {};
    for_columns(first, least(first + kStretch, end), [&](Columns at) { sum += term(at); });
    total += sum_lanes(sum);
  }
  return total;
}

/// One row of logits, with each token's unnormalised probability.
class Row {
 public:
  Row(const Logits& job, int64_t row, Scratch& scratch)
      : size(job.vocabulary),
        logits(job.values.at(row)),
        top(maximum(logits, size)),
        weights(scratch.floats(size)),
        factor_(job.inverse_temperature) {
    total = sum_over(0, size, [&](Columns at) {
      const Vec weight = exponential(exponent(at));
      at.write(weights, weight);
      return weight;
    });
  }

  Vec exponent(Columns at) const {
    return larger(splat(kLeastExponent), (at.read(logits, -kInfinity) - top) * factor_);
  }

  /// The weight of the tokens [first, end) whose logits are not below `cutoff`.
  double kept_weight(float cutoff, int64_t first, int64_t end) const {
    return sum_over(first, end, [&](Columns at) {
      return at.read(logits) < cutoff ? Vec{} : at.read(weights);
    });
  }
  double kept_weight(float cutoff) const { return kept_weight(cutoff, 0, size); }

  double kept_count(float cutoff) const {
    return sum_over(0, size, [&](Columns at) {
      return at.read(logits, -kInfinity) < cutoff ? Vec{} : splat(1);
    });
  }

  const int64_t size;
  const float* const logits;
  const float top;
  float* const weights;
  double total = 0;

 private:
  float factor_;
};

float cutoff_of(const Logits& job, int64_t row) {
  return job.cutoffs == nullptr ? -kInfinity : job.cutoffs[row];
}

/// Bisects for the largest float at which the monotonic predicate `enough` holds.
template <typename Test>
float highest_cutoff(const Test& enough) {
  // Floats of one sign are ordered like their bits.
  const auto float_at = [](int64_t rank) {
    const float size = __builtin_bit_cast(float, static_cast<uint32_t>(rank < 0 ? -rank : rank));
    return rank < 0 ? -size : size;
  };
  int64_t high = __builtin_bit_cast(uint32_t, kInfinity);
  int64_t low = -high;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (enough(float_at(middle)) ? low : high) = middle;
  }
  return float_at(low);
}

int64_t first_likeliest(const float* logits, int64_t size) {
  const float top = maximum(logits, size);
  int64_t token = 0;
  while (token < size - 1 && logits[token] != top) {
    ++token;
  }
  return token;
}

/// The first kept token at which the cumulative weight passes the share `uniform` of the whole.
int64_t invert_distribution(const Row& row, float cutoff, float uniform) {
  const double goal = row.kept_weight(cutoff) * uniform;
  double passed = 0;
  int64_t first = 0;
  for (; first + kStretch < row.size; first += kStretch) {
    const double through = passed + row.kept_weight(cutoff, first, first + kStretch);
    if (through > goal) {
      break;
    }
    passed = through;
  }
  // Rounding can leave the goal just out of reach; the block's last eligible token is then taken.
  int64_t chosen = first;
  for (int64_t token = first; token < least(first + kStretch, row.size) && passed <= goal;
       ++token) {
    if (row.logits[token] >= cutoff && row.weights[token] > 0) {
      chosen = token;
      passed += row.weights[token];
    }
  }
  return chosen;
}

}  // namespace

template <Isa>
void FindCutoffs::run(Tasks& tasks) const {
  Scratch scratch;
  for (int64_t index = 0; tasks.take(index);) {
    const Row row(logits, index, scratch);
    float cutoff = -kInfinity;
    if (top_k > 0 && top_k < row.size) {
      cutoff = highest_cutoff([&](float x) { return row.kept_count(x) >= top_k; });
    }
    if (top_p < 1) {
      const double goal = row.kept_weight(cutoff) * top_p;
      cutoff = highest_cutoff([&](float x) { return row.kept_weight(x) >= goal; });
    }
    logits.cutoffs[index] = cutoff;
  }
}

template <Isa>
void PickTokens::run(Tasks& tasks) const {
  Scratch scratch;
  for (int64_t index = 0; tasks.take(index);) {
    tokens[index] = static_cast<int32_t>(
        uniforms == nullptr ? first_likeliest(logits.values.at(index), logits.vocabulary)
                            : invert_distribution(Row(logits, index, scratch),
                                                  cutoff_of(logits, index), uniforms[index]));
  }
}

template <Isa>
void ScoreTokens::run(Tasks& tasks) const {
  Scratch scratch;
  const double factor = logits.inverse_temperature;
  for (int64_t index = 0; tasks.take(index);) {
    const Row row(logits, index, scratch);
    const int64_t target = targets[index];
    const double log_total = __builtin_log(row.total);
    double log_kept = log_total;
    if (logits.cutoffs != nullptr) {
      const float cutoff = logits.cutoffs[index];
      const float outsider = row.logits[target] < cutoff ? row.weights[target] : 0;
      log_kept = __builtin_log(row.kept_weight(cutoff) + outsider);
    }
    const double weighted_exponents =
        sum_over(0, row.size, [&](Columns at) { return at.read(row.weights) * row.exponent(at); });

    const double top = row.top;
    logprobs[index] = static_cast<float>((row.logits[target] - top) * factor - log_kept);
    entropy[index] = static_cast<float>(log_total - weighted_exponents / row.total);
    log_sum_kept[index] = static_cast<float>(top * factor + log_kept);
    log_sum_all[index] = static_cast<float>(top * factor + log_total);
  }
}

template <Isa>
void ScoreTokensBackward::run(Tasks& tasks) const {
  const float factor = forward.logits.inverse_temperature;
  for (int64_t index = 0; tasks.take(index);) {
    float* row = forward.logits.values.at(index);
    const int64_t target = forward.targets[index];
    const float cutoff = cutoff_of(forward.logits, index);
    const float pull = d_logprobs[index] * factor;
    const float log_sum_kept = forward.log_sum_kept[index];
    const auto logprobs = [&](Vec logits, float log_sum) {
      return multiply_add(logits, splat(factor), splat(-log_sum));
    };
    // The target is always kept, so account for its probability if the cutoff below drops it.
    const float missed = target >= 0 && row[target] < cutoff
                             ? exponential(logprobs(splat(row[target]), log_sum_kept))[0]
                             : 0;

    for_columns(0, forward.logits.vocabulary, [&](Columns at) {
      const Vec logits = at.read(row);
      Vec grad = logits < cutoff ? Vec{} : exponential(logprobs(logits, log_sum_kept)) * -pull;
      if (d_entropy != nullptr) {
        const Vec all = logprobs(logits, forward.log_sum_all[index]);
        grad -= exponential(all) * (all + forward.entropy[index]) * (d_entropy[index] * factor);
      }
      at.write(row, grad);
    });
    if (target >= 0) {
      row[target] += pull * (1 - missed);
    }
  }
}

template void FindCutoffs::run<kIsa>(Tasks&) const;
template void PickTokens::run<kIsa>(Tasks&) const;
template void ScoreTokens::run<kIsa>(Tasks&) const;
template void ScoreTokensBackward::run<kIsa>(Tasks&) const;

}  // namespace inphase::ops::cpu
