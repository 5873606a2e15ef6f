#include "sample/prefill.h"

#include "core/device.h"
#include "kernels/chunk.h"
#include "sample/adapter_slots.h"
#include "sample/cached_pass.h"
#include "sample/steering.h"

namespace inphase {
namespace {

using kernels::kPageTokens;

/// Consecutive tokens of a group's history.
struct Piece {
  const Siblings* group;
  int64_t position;
  Tokens tokens;  // the piece's tokens, plus the next one

  Sequence& leader() const { return *group->front(); }
  int64_t rows() const { return std::ssize(tokens) - 1; }
};

/// One forward pass over some pieces.
class Pass {
 public:
  Pass(const Model& model, const Cache& cache, std::vector<Piece> pieces)
      : model_(model), cache_(cache), pieces_(std::move(pieces)) {
    std::vector<ops::Span> spans;
    for (const Piece& piece : pieces_) {
      spans.push_back(
          span_of(piece.leader(), std::span(piece.tokens).first(piece.rows()), piece.position));
      next_tokens_.insert(next_tokens_.end(), piece.tokens.begin() + 1, piece.tokens.end());
    }
    batch_ = model.make_batch(spans);
  }

  void run(const SamplingOptions& options) {
    if (options.keep_routes) {
      replay_known_routes();
    }
    batch_.adapters = adapters_of(pieces_, options);
    await_other_samplers(model_, Lockstep::kPrefill);
    const Tensor hidden = run_model(model_, batch_, cache_);
    if (options.keep_routes) {
      keep_new_routes();
    }
    score_prompts(hidden, options);
    if (options.speculation.method == Speculation::Method::kMtp) {
      feed_head(hidden);
    }
  }

  void run_head_alone(const SamplingOptions& /*options*/) {
    feed_head(model_.mtp_head()->unread_inputs(cache_).index_select(0, batch_.cache_rows));
  }

 private:
  void feed_head(const Tensor& hidden) const {
    const std::vector<int32_t>& edges = batch_.segments.boundaries;
    std::vector<int64_t> last_rows(pieces_.size());
    std::transform(edges.begin() + 1, edges.end(), last_rows.begin(),
                   [](int32_t end) { return end - 1; });
    feed_mtp_head(model_, cache_, batch_, hidden, upload(next_tokens_, model_.device()),
                  {batch_.slots, upload(last_rows, model_.device())});
  }

  Tensor rows_of(const Tensor& all, int64_t piece) const {
    return all.narrow(0, batch_.segments.boundaries[piece], batch_.segments.length(piece));
  }

  /// A sequence that was preempted keeps the routes that it was sampled with.
  void replay_known_routes() {
    const Tensor given = empty_routes(model_, batch_.segments.rows(), at::kCPU).fill_(-1);
    for (int64_t index = 0; index < std::ssize(pieces_); ++index) {
      const std::vector<int16_t>& known = pieces_[index].leader().reply.routes;
      const int64_t first = pieces_[index].position * given.stride(0);
      if (const Tensor own = rows_of(given, index); first < std::ssize(known)) {
        std::copy_n(known.begin() + first, own.numel(), own.data_ptr<int32_t>());
      }
    }
    batch_.routing.given = upload(given, model_.device());
    batch_.routing.chosen = at::empty_like(batch_.routing.given);
  }

  void keep_new_routes() const {
    const Tensor chosen = batch_.routing.chosen.cpu();
    for (int64_t index = 0; index < std::ssize(pieces_); ++index) {
      for (Sequence* member : *pieces_[index].group) {
        if (std::ssize(member->reply.routes) == pieces_[index].position * chosen.stride(0)) {
          append_routes(rows_of(chosen, index), member->reply);
        }
      }
    }
  }

  std::shared_ptr<const RowAdapters> adapters_of(std::span<const Piece> pieces,
                                                 const SamplingOptions& options) const {
    if (options.adapters == nullptr) {
      return nullptr;
    }
    std::vector<int32_t> slots;
    for (const Piece& piece : pieces) {
      slots.insert(slots.end(), piece.rows(), piece.leader().job->prompt.adapter_slot);
    }
    return options.adapters->for_rows(upload(slots, model_.device()));
  }

  void score_prompts(const Tensor& hidden, const SamplingOptions& options) const {
    for (int64_t index = 0; index < std::ssize(pieces_); ++index) {
      const Piece& piece = pieces_[index];
      Job& job = *piece.leader().job;
      const int64_t first = job.next_row_to_score() - piece.position;
      const int64_t end =
          std::min(piece.rows(), piece.leader().prompt_length() - 1 - piece.position);
      if (first < end) {
        const ActiveAdapters of_head(adapters_of({&piece, 1}, options));
        const Tokens targets(piece.tokens.begin() + first + 1, piece.tokens.begin() + end + 1);
        const Tensor scores = model_.head()
                                  .score(rows_of(hidden, index).slice(0, first, end),
                                         upload(targets, model_.device()), {})
                                  .cpu();
        std::copy_n(scores.const_data_ptr<float>(), end - first,
                    std::back_inserter(job.prompt_logprobs));
        if (const int64_t count = job.top_logprobs(); count > 0) {
          std::ranges::move(
              likeliest_tokens(model_, rows_of(hidden, index).slice(0, first, end), count),
              std::back_inserter(job.prompt_alternatives));
        }
      }
    }
  }

  const Model& model_;
  const Cache& cache_;
  std::vector<Piece> pieces_;
  Tokens next_tokens_;
  ops::Batch batch_;
};

void prepare_slots(Cache& cache, const std::vector<Siblings>& groups) {
  Copies restored;
  std::vector<int64_t> fresh;
  for (const Siblings& group : groups) {
    const Sequence& leader = *group.front();
    if (leader.prefix_slot < 0) {
      fresh.push_back(leader.slot);
    } else {
      restored.from.push_back(leader.prefix_slot);
      restored.to.push_back(leader.slot);
    }
  }
  // In this order, since a prefix may have been evicted to give its slot to a fresh sequence.
  cache.restore_slots(restored);
  cache.clear_slots(fresh);
}

/// Prefills each leader up to the last multiple of `unit` tokens in its history.
int64_t extend(const Model& model, const Cache& cache, const std::vector<Siblings>& groups,
               int64_t unit, const SamplingOptions& options,
               decltype(&Pass::run) run = &Pass::run) {
  const int64_t alignment = model.span_alignment();
  const int64_t max_rows = round_up(options.prefill_tokens, alignment);
  std::vector<Piece> pieces;
  int64_t room = max_rows;
  int64_t computed = 0;
  const auto run_pieces = [&] {
    if (!pieces.empty()) {
      (Pass(model, cache, std::exchange(pieces, {})).*run)(options);
    }
    room = max_rows;
  };
  for (const Siblings& group : groups) {
    Sequence& leader = *group.front();
    const int64_t end = leader.position() / unit * unit;
    for (int64_t& done = leader.prefilled; done < end;) {
      const int64_t rows = std::min(end - done, room);
      pieces.push_back({&group, done, leader.tokens(done, done + rows + 1)});
      done += rows;
      computed += rows;
      room -= round_up(rows, alignment);
      if (room == 0) {
        run_pieces();
      }
    }
  }
  run_pieces();
  return computed;
}

void fork(Cache& cache, const std::vector<Siblings>& groups) {
  Copies slots;
  Copies pages;
  for (const Siblings& group : groups) {
    const Sequence& leader = *group.front();
    for (const Sequence* member : std::span(group).subspan(1)) {
      slots.from.push_back(leader.slot);
      slots.to.push_back(member->slot);
      // Full pages are shared, but each member writes on in its own copy of a partial one.
      if (leader.position() % kPageTokens != 0) {
        pages.from.push_back(leader.pages.back());
        pages.to.push_back(member->pages.back());
      }
    }
  }
  cache.copy_slots(slots);
  cache.copy_pages(pages);
}

}  // namespace

int64_t prefill(const Model& model, Cache& cache, Scheduler& scheduler,
                const std::vector<Siblings>& groups, const SamplingOptions& options) {
  prepare_slots(cache, groups);
  int64_t computed = 0;
  if (scheduler.keeps_prefixes()) {
    computed += extend(model, cache, groups, kPageTokens, options);
    Copies states;
    for (const Siblings& group : groups) {
      scheduler.remember(*group.front(), group.front()->prefilled, states);
    }
    cache.copy_slots(states);
  }
  computed += extend(model, cache, groups, 1, options);
  fork(cache, groups);
  return computed;
}

void catch_up_mtp_head(const Model& model, const Cache& cache,
                       const std::vector<Sequence*>& sequences, const SamplingOptions& options) {
  std::vector<Siblings> each_alone;
  for (Sequence* sequence : sequences) {
    sequence->prefilled = sequence->position() - std::exchange(sequence->unread_by_head, 0);
    each_alone.push_back({sequence});
  }
  extend(model, cache, each_alone, 1, options, &Pass::run_head_alone);
}

}  // namespace inphase
