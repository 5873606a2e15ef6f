#include "sample/draft_checker.h"

#include "kernels/delta_recent.h"
#include "ops/delta_net.h"
#include "sample/cached_pass.h"

namespace inphase {

using kernels::kMostDraftRows;

DraftChecker::Buffer::Buffer(const Tensor& all, int64_t sequences, int64_t width,
                             int64_t pages_per_sequence)
    : inputs(all, sequences * width, pages_per_sequence),
      results(all.narrow(0, StepInputs::size(sequences * width, pages_per_sequence),
                         3 * sequences * width)
                  .view({3, sequences, width})) {}

DraftChecker::DraftChecker(const Model& model, Cache& cache, const DraftVocabulary& vocabulary,
                           CacheCapacity capacity)
    : model_(model),
      cache_(cache),
      vocabulary_(vocabulary),
      pages_per_sequence_(capacity.pages_per_sequence),
      padding_slot_(static_cast<int32_t>(capacity.all_slots() - 1)) {
  const int64_t rows = padded_batch(capacity.drafting, model) * kMostDraftRows;
  buffer_ = at::empty({Buffer::size(rows, pages_per_sequence_)},
                      at::device(model.device()).dtype(at::kInt));
  if (capacity.backup_slots > 0) {
    cache.clear_slots({padding_slot_});
  }
}

void DraftChecker::guess(const Buffer& buffer) const {
  const MtpHead& mtp_head = *model_.mtp_head();
  const Tensor tokens = buffer.tokens();
  const auto column = [&](const Tensor& rows, int64_t index) {
    return rows.unflatten(0, tokens.sizes()).select(1, index).contiguous();
  };
  ops::Batch batch = {.slots = column(buffer.inputs.slots, 0),
                      .page_table = column(buffer.inputs.page_table, 0)};
  if (model_.has_vision()) {
    batch.rope_shifts = column(buffer.inputs.rope_shifts, 0);
  }
  Tensor hidden = mtp_head.latest_outputs(cache_).index_select(0, batch.slots);
  for (int64_t ahead = 1; ahead < tokens.size(1); ++ahead) {
    if (ahead > 1) {
      // Kernels read these early, so the embedding, which none overtakes, must lie between.
      batch.positions = column(buffer.inputs.positions, ahead - 2);
      hidden = mtp_head.forward(hidden, model_.embedding().embed(batch.tokens), batch, &cache_);
    }
    Tensor given = tokens.select(1, ahead);
    batch.tokens = at::where(given == kLeftToHead, vocabulary_.likeliest(hidden), given);
    given.copy_(batch.tokens);
  }
}

void DraftChecker::verify(const Buffer& buffer, const RowDistributions& distributions,
                          Pass& pass) const {
  const StepInputs& inputs = buffer.inputs;
  pass.batch = {.tokens = buffer.tokens().flatten(),
                .positions = inputs.positions,
                .slots = inputs.slots,
                .page_table = inputs.page_table,
                .rope_shifts = inputs.rope_shifts_for(model_),
                .drafts = &pass.drafts};
  pass.hidden = run_model(model_, pass.batch, cache_);
  Tensor drawn = buffer.results.slice(0, 1).flatten(1);
  const auto [tokens, logprobs] = distributions.draw(model_, pass.hidden, inputs.uniforms);
  at::stack_out(drawn, {tokens, logprobs.view(at::kInt)});
}

void DraftChecker::commit(const Buffer& buffer, const Pass& pass, bool predicts) const {
  const Tensor tokens = buffer.tokens();
  const Tensor drawn = buffer.results[1];
  const StepInputs& inputs = buffer.inputs;
  const Tensor is_guess = inputs.positions.view_as(tokens).slice(1, 1) >= 0;
  const Tensor is_drawn = tokens.slice(1, 1) == drawn.slice(1, 0, -1);
  const Tensor right = (is_guess & is_drawn).cumprod(1).sum(1);
  ops::commit_drafts(pass.drafts, right);
  if (predicts) {
    const Tensor first_rows = at::arange(0, tokens.numel(), pass.drafts.width, right.options());
    feed_mtp_head(model_, cache_, pass.batch, pass.hidden, drawn.flatten(),
                  {inputs.slots.view_as(tokens).select(1, 0), first_rows + right});
  }
}

Tensor DraftChecker::check(const std::vector<Sequence*>& sequences,
                           const std::vector<Tokens>& drafts, const SamplingOptions& options) {
  const bool predicts = options.speculation.method == Speculation::Method::kMtp;
  // Two widths keep the graphs few.
  const bool has_guesses = !std::ranges::all_of(drafts, &Tokens::empty);
  const int64_t width =
      has_guesses ? std::min<int64_t>(1 + options.speculation.draft_tokens, kMostDraftRows) : 1;
  const int64_t count = padded_batch(std::ssize(sequences), model_);

  const Tensor staging = at::empty({Buffer::size(count * width, pages_per_sequence_)},
                                   at::dtype(at::kInt).pinned_memory(true));
  const Buffer staged(staging, count, width, pages_per_sequence_);
  staged.inputs.pad_all(padding_slot_);
  auto* tokens = staged.results.data_ptr<int32_t>();
  std::fill_n(tokens, count * width, 0);
  RowDistributions distributions;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const Sequence& sequence = *sequences[index];
    tokens[index * width] = sequence.latest_token();
    std::ranges::copy(drafts[index], tokens + index * width + 1);
    for (int64_t ahead = 0; ahead <= std::ssize(drafts[index]); ++ahead) {
      staged.inputs.describe(index * width + ahead, sequence, ahead);
    }
    distributions.append(sequence.job->distribution, width);
  }
  buffer_.narrow(0, 0, staging.size(0)).copy_(staging, /*non_blocking=*/true);

  const Buffer buffer(buffer_, count, width, pages_per_sequence_);
  // Both graphs are captured in the same call, and always run one right after the other.
  const int64_t key = 2 * (count * kMostDraftRows + width);
  Pass pass = {.drafts = {.width = width}};
  graphs_.run(key, distributions, options, [&] {
    if (predicts) {
      guess(buffer);
    }
    verify(buffer, distributions, pass);
  });
  staged.results.copy_(buffer.results, /*non_blocking=*/true);
  const c10::Event copied = record_event(model_.device());
  graphs_.run(key + 1, distributions, options, [&] { commit(buffer, pass, predicts); });
  copied.synchronize();
  return staged.results;
}

}  // namespace inphase
