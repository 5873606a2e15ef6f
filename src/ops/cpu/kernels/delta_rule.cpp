// The rows of a head's state [value width, key width] are independent, so a strip of kLanes rows
// processes a whole chunk of tokens while it stays in L1. Chunking does not change the arithmetic.

#include "ops/cpu/kernels/simd.h"

namespace inphase::ops::cpu {
namespace {

constexpr int64_t kChunkTokens = 32;

/// One value head of one segment. A strip is laid out as [key vectors, kLanes rows].
class Head {
 public:
  Head(const DeltaRule& rule, int64_t task)
      : rule(rule),
        segment(task / rule.value_heads),
        index(task % rule.value_heads),
        begin(rule.boundaries[segment]),
        end(rule.boundaries[segment + 1]),
        key_vectors(parts_of(rule.key_width, kLanes)),
        strips(parts_of(rule.value_width, kLanes)),
        strip_size(key_vectors * kLanes) {}

  /// A strip's place among the value columns.
  Columns columns(int64_t strip) const {
    return {strip * kLanes, rule.value_width - strip * kLanes};
  }

  /// Null states read as zero.
  void load_strip(View states, int64_t strip, Vec* to) const {
    const int64_t rows = states.data == nullptr ? 0 : least(columns(strip).left, kLanes);
    for (int64_t row = 0; row < rows; ++row) {
      const float* from = state_row(states, strip * kLanes + row);
      for_columns(0, rule.key_width, [&](Columns at) { to[at.first + row] = at.read(from); });
    }
    for (int64_t row = rows; row < kLanes; ++row) {
      for_columns(0, rule.key_width, [&](Columns at) { to[at.first + row] = Vec{}; });
    }
  }

  void store_strip(const Vec* from, View states, int64_t strip) const {
    const int64_t rows = states.data == nullptr ? 0 : least(columns(strip).left, kLanes);
    for (int64_t row = 0; row < rows; ++row) {
      float* to = state_row(states, strip * kLanes + row);
      for_columns(0, rule.key_width, [&](Columns at) { at.write(to, from[at.first + row]); });
    }
  }

  /// The strip times a query or key.
  Vec read(const Vec* strip, const Vec* key) const {
    Vec sums[kLanes] = {};
    for (int64_t vector = 0; vector < key_vectors; ++vector) {
#pragma GCC unroll 16
      for (int64_t row = 0; row < kLanes; ++row) {
        sums[row] = multiply_add(strip[vector * kLanes + row], key[vector], sums[row]);
      }
    }
    return sum_each(sums);
  }

  /// after = decay * before + value key'. The two strips may alias.
  void write(const Vec* before, float decay, Vec value, const Vec* key, Vec* after) const {
    for (int64_t vector = 0; vector < key_vectors; ++vector) {
      const Vec key_part = key[vector];
#pragma GCC unroll 16
      for (int64_t row = 0; row < kLanes; ++row) {
        const int64_t place = vector * kLanes + row;
        after[place] = multiply_add(splat(value[row]), key_part, before[place] * decay);
      }
    }
  }

  const DeltaRule& rule;
  const int64_t segment;
  const int64_t index;
  const int64_t begin;
  const int64_t end;
  const int64_t key_vectors;
  const int64_t strips;
  const int64_t strip_size;

 private:
  float* state_row(View states, int64_t row) const {
    const int64_t slot = rule.slots == nullptr ? segment : rule.slots[segment];
    return states.at(slot, index) + row * rule.key_width;
  }
};

/// The queries, keys and gates of some consecutive tokens, which all strips share.
class Chunk {
 public:
  Chunk(const Head& head, int64_t first_row, Scratch& scratch)
      : first_row(first_row),
        tokens(least(kChunkTokens, head.end - first_row)),
        head_(head),
        queries_(scratch.vectors(2 * kChunkTokens * head.key_vectors)),
        keys_(queries_ + kChunkTokens * head.key_vectors) {
    const DeltaRule& rule = head.rule;
    const int64_t key_head = head.index / (rule.value_heads / rule.key_heads);
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t row = first_row + token;
      decay[token] = __builtin_expf(rule.g.at(row)[head.index]);
      beta[token] = rule.beta.at(row)[head.index];
      for_columns(0, rule.key_width, [&](Columns at) {
        query(token)[at.first / kLanes] = at.read(rule.q.at(row, key_head));
        key(token)[at.first / kLanes] = at.read(rule.k.at(row, key_head));
      });
    }
  }

  Vec* query(int64_t token) const { return queries_ + token * head_.key_vectors; }
  Vec* key(int64_t token) const { return keys_ + token * head_.key_vectors; }

  /// Updates a strip with one token. Returns the error: its value minus the state's prediction.
  Vec advance(int64_t token, int64_t strip, const Vec* before, Vec* after) const {
    const Vec value = head_.columns(strip).read(head_.rule.v.at(first_row + token, head_.index));
    const Vec error = value - decay[token] * head_.read(before, key(token));
    head_.write(before, decay[token], beta[token] * error, key(token), after);
    return error;
  }

  const int64_t first_row;
  const int64_t tokens;
  float decay[kChunkTokens];
  float beta[kChunkTokens];

 private:
  const Head& head_;
  Vec* queries_;
  Vec* keys_;
};

/// The gradients of one token that are sums over all strips.
struct TokenGradients {
  Vec* query;
  Vec* key;
  Vec g = {};  // both still to be summed over their lanes
  Vec beta = {};
};

/// Backpropagates `d_strip` through one token, and returns the gradient of the token's value.
Vec step_back(const Head& head, const Chunk& chunk, int64_t token, const Vec* before, Vec error,
              Vec d_out, Vec* d_strip, TokenGradients& sums) {
  const float decay = chunk.decay[token];
  const Vec* key = chunk.key(token);
  head.write(d_strip, 1, d_out, chunk.query(token), d_strip);
  const Vec written = chunk.beta[token] * error;
  const Vec d_written = head.read(d_strip, key);
  const Vec d_value = chunk.beta[token] * d_written;
  const float own_share = sum_lanes(d_out * written);
  sums.beta += d_written * error;

  for (int64_t vector = 0; vector < head.key_vectors; ++vector) {
    const Vec minus_key = -key[vector];
    Vec d_query = {};
    Vec d_writing_key = {};
    Vec d_reading_key = {};
    Vec d_decay = {};
#pragma GCC unroll 16
    for (int64_t row = 0; row < kLanes; ++row) {
      const Vec state = before[vector * kLanes + row];
      Vec& d_state = d_strip[vector * kLanes + row];
      const Vec d_decayed = multiply_add(splat(d_value[row]), minus_key, d_state);
      d_query = multiply_add(splat(d_out[row]), state, d_query);
      d_writing_key = multiply_add(splat(written[row]), d_state, d_writing_key);
      d_reading_key = multiply_add(splat(d_value[row]), state, d_reading_key);
      d_decay = multiply_add(d_decayed, state, d_decay);
      d_state = d_decayed * decay;
    }
    sums.query[vector] += decay * d_query + own_share * key[vector];
    sums.key[vector] += d_writing_key - decay * d_reading_key;
    sums.g += decay * d_decay;
  }
  return d_value;
}

/// Backpropagates `d_state` through a chunk, recomputing its states from `checkpoint`.
void chunk_back(const DeltaRuleBackward& job, const Head& head, const Chunk& chunk,
                const Vec* checkpoint, Vec* d_state, Scratch& scratch) {
  const int64_t sum_size = 2 * head.key_vectors;
  Vec* history = scratch.vectors(kChunkTokens * (head.strip_size + sum_size));
  Vec* zeros = history + kChunkTokens * head.strip_size;
  std::memset(zeros, 0, chunk.tokens * sum_size * sizeof(Vec));
  TokenGradients sums[kChunkTokens];
  for (int64_t token = 0; token < chunk.tokens; ++token) {
    sums[token] = {zeros + token * sum_size, zeros + token * sum_size + head.key_vectors};
  }

  for (int64_t strip = 0; strip < head.strips; ++strip) {
    const auto before = [&](int64_t token) {
      return token == 0 ? checkpoint + strip * head.strip_size
                        : history + (token - 1) * head.strip_size;
    };
    Vec errors[kChunkTokens];
    for (int64_t token = 0; token < chunk.tokens; ++token) {
      errors[token] = chunk.advance(token, strip, before(token), history + token * head.strip_size);
    }
    const Columns at = head.columns(strip);
    for (int64_t token = chunk.tokens - 1; token >= 0; --token) {
      const int64_t row = chunk.first_row + token;
      const Vec d_out = at.read(job.d_out.at(row, head.index));
      at.write(job.d_v.at(row, head.index),
               step_back(head, chunk, token, before(token), errors[token], d_out,
                         d_state + strip * head.strip_size, sums[token]));
    }
  }

  for (int64_t token = 0; token < chunk.tokens; ++token) {
    const int64_t row = chunk.first_row + token;
    for_columns(0, head.rule.key_width, [&](Columns at) {
      at.write(job.d_q.at(row, head.index), sums[token].query[at.first / kLanes]);
      at.write(job.d_k.at(row, head.index), sums[token].key[at.first / kLanes]);
    });
    job.d_g.at(row)[head.index] = sum_lanes(sums[token].g);
    job.d_beta.at(row)[head.index] = sum_lanes(sums[token].beta);
  }
}

/// Fills in the state at the start of each of `chunks` chunks, from the first one's.
void write_checkpoints(const Head& head, int64_t chunks, Vec* checkpoints, Scratch& scratch) {
  for (int64_t index = 0; index + 1 < chunks; ++index) {
    const Chunk chunk(head, head.begin + index * kChunkTokens, scratch);
    for (int64_t strip = 0; strip < head.strips; ++strip) {
      Vec* start = checkpoints + (index * head.strips + strip) * head.strip_size;
      Vec* next = start + head.strips * head.strip_size;
      for (int64_t token = 0; token < chunk.tokens; ++token) {
        chunk.advance(token, strip, token == 0 ? start : next, next);
      }
    }
  }
}

/// An empty segment counts as one chunk, so that its state is passed on.
int64_t count_chunks(const Head& head) {
  return head.begin == head.end ? 1 : parts_of(head.end - head.begin, kChunkTokens);
}

}  // namespace

template <Isa>
void DeltaRule::run(Tasks& tasks) const {
  Scratch state_scratch;
  Scratch chunk_scratch;
  for (int64_t task = 0; tasks.take(task);) {
    const Head head(*this, task);
    const int64_t chunks = count_chunks(head);
    // With one chunk, as in decoding, a strip is finished before the next is loaded.
    const int64_t strip_stride = chunks == 1 ? 0 : head.strip_size;
    Vec* state = state_scratch.vectors(head.strips * head.strip_size);
    for (int64_t index = 0; index < chunks; ++index) {
      const Chunk chunk(head, head.begin + index * kChunkTokens, chunk_scratch);
      for (int64_t strip = 0; strip < head.strips; ++strip) {
        Vec* rows = state + strip * strip_stride;
        if (index == 0) {
          head.load_strip(initial_states, strip, rows);
        }
        for (int64_t token = 0; token < chunk.tokens; ++token) {
          chunk.advance(token, strip, rows, rows);
          head.columns(strip).write(out.at(chunk.first_row + token, head.index),
                                    head.read(rows, chunk.query(token)));
        }
        if (index == chunks - 1) {
          head.store_strip(rows, final_states, strip);
        }
      }
    }
  }
}

template <Isa>
void DeltaRuleBackward::run(Tasks& tasks) const {
  Scratch state_scratch;
  Scratch chunk_scratch;
  Scratch history_scratch;
  for (int64_t task = 0; tasks.take(task);) {
    const Head head(forward, task);
    const int64_t chunks = count_chunks(head);
    const int64_t state_size = head.strips * head.strip_size;
    Vec* d_state = state_scratch.vectors((1 + chunks) * state_size);
    Vec* checkpoints = d_state + state_size;
    for (int64_t strip = 0; strip < head.strips; ++strip) {
      head.load_strip(forward.initial_states, strip, checkpoints + strip * head.strip_size);
      head.load_strip(d_final_states, strip, d_state + strip * head.strip_size);
    }
    write_checkpoints(head, chunks, checkpoints, chunk_scratch);
    for (int64_t index = chunks - 1; index >= 0; --index) {
      const Chunk chunk(head, head.begin + index * kChunkTokens, chunk_scratch);
      chunk_back(*this, head, chunk, checkpoints + index * state_size, d_state, history_scratch);
    }
    for (int64_t strip = 0; strip < head.strips; ++strip) {
      head.store_strip(d_state + strip * head.strip_size, d_initial_states, strip);
    }
  }
}

template void DeltaRule::run<kIsa>(Tasks&) const;
template void DeltaRuleBackward::run<kIsa>(Tasks&) const;

}  // namespace inphase::ops::cpu
