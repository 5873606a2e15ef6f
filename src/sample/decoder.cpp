#include "sample/decoder.h"

#include <bit>

#include "core/device.h"
#include "sample/adapter_slots.h"
#include "sample/cached_pass.h"
#include "sample/steering.h"

namespace inphase {
namespace {

constexpr size_t kLeastPageTableWidth = 16;

/// Queues a copy to the host, which the step then waits for.
Tensor download(const Tensor& values, Step& step) {
  Tensor copy = at::empty(values.sizes(), at::dtype(at::kInt).pinned_memory(values.is_cuda()));
  copy.copy_(values, /*non_blocking=*/true);
  if (values.is_cuda()) {
    step.done = std::make_shared<c10::Event>(record_event(values.device()));
  }
  return copy;
}

}  // namespace

void Step::report_to(Scheduler& scheduler) const {
  if (done) {
    done->synchronize();
  }
  const auto values = results.accessor<int32_t, 2>();
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    if (routes.defined() && !sequences[row]->reply.ended) {
      append_routes(routes[row], sequences[row]->reply);
    }
    scheduler.record(*sequences[row], values[0][row], std::bit_cast<float>(values[1][row]));
  }
}

Decoder::Decoder(const Model& model, CacheCapacity capacity)
    : model_(model),
      capacity_(capacity),
      cache_(model.cache_layout().with_rings_of(capacity.ring_pages), capacity.all_slots(),
             capacity.pages, model.device()),
      draft_vocabulary_(model) {
  latest_tokens_ =
      at::zeros({capacity.all_slots() + 1}, at::device(model.device()).dtype(at::kInt));
  adapter_slots_ = at::full_like(latest_tokens_, -1);
  make_step_buffers();
}

void Decoder::make_step_buffers() {
  const int64_t rows = padded_batch(capacity_.slots, model_);
  step_routes_ = empty_routes(model_, rows, model_.device());
  if constexpr (kCudaBuilt) {
    if (model_.has_decode_kernels()) {
      mailbox_ = std::make_unique<ops::cuda::StepMailbox>(
          latest_tokens_, StepInputs::size(rows, capacity_.pages_per_sequence));
    }
  }
  if (DraftChecker::serves(model_) && capacity_.drafting > 0) {
    draft_checker_ = std::make_unique<DraftChecker>(model_, cache_, draft_vocabulary_, capacity_);
  }
}

void Decoder::grow_to(const CacheCapacity& capacity) {
  if (capacity_.covers(capacity)) {
    return;
  }
  drop_graphs();
  draft_checker_.reset();
  cache_.grow_to(capacity.pages);
  capacity_.pages = std::max(capacity_.pages, capacity.pages);
  capacity_.pages_per_sequence =
      std::max(capacity_.pages_per_sequence, capacity.pages_per_sequence);
  make_step_buffers();
}

void Decoder::take_over(const std::vector<Sequence*>& sequences) {
  std::vector<int64_t> slots;
  Tokens tokens;
  std::vector<int32_t> adapters;
  for (const Sequence* sequence : sequences) {
    adapters.push_back(sequence->job->prompt.adapter_slot);
    slots.push_back(sequence->slot);
    tokens.push_back(sequence->latest_token());
  }
  if (!slots.empty()) {
    latest_tokens_.index_copy_(0, upload(slots, model_.device()), upload(tokens, model_.device()));
  }
  if (!slots.empty() && model_.lora().by_row) {
    adapter_slots_.index_copy_(0, upload(slots, model_.device()),
                               upload(adapters, model_.device()));
  }
}

std::shared_ptr<const RowAdapters> Decoder::adapters_in(const Tensor& slots,
                                                        const SamplingOptions& options) const {
  return options.adapters != nullptr
             ? options.adapters->for_rows(adapter_slots_.index_select(0, slots))
             : nullptr;
}

/// The input of the head, on the pipeline's last stage.
Tensor Decoder::forward(ops::Batch batch, const SamplingOptions& options) {
  if (options.keep_routes) {
    batch.routing.chosen = step_routes_.narrow(0, 0, batch.tokens.size(0));
  }
  Tensor hidden = run_model(model_, batch, cache_);
  if (options.speculation.method == Speculation::Method::kMtp) {
    ops::write_rows(model_.mtp_head()->unread_inputs(cache_), batch.own_cache_rows(), hidden);
  }
  return hidden;
}

ops::SampledTokens Decoder::draw(const Tensor& hidden, const Tensor& uniforms,
                                 const std::vector<Sequence*>& sequences) const {
  ops::SampledTokens sampled;
  if (has_steered(sequences)) {
    sampled = draw_steered(model_, hidden, uniforms, sequences);
  } else if (hidden.defined()) {
    sampled = RowDistributions(sequences).draw(model_, hidden, uniforms);
  }
  if (!hidden.defined()) {
    sampled = {at::zeros_like(uniforms, at::kInt), at::zeros_like(uniforms)};
  }
  if (const RankGroup& pp = model_.mesh().pp; pp.size() > 1) {
    const Tensor both = as_integers(sampled);
    pp.all_reduce(both);  // from the last stage to all
    sampled = {both[0], both[1].view(at::kFloat)};
  }
  return sampled;
}

ops::SampledTokens Decoder::sample(ops::Batch batch, const Tensor& uniforms,
                                   const std::vector<Sequence*>& sequences,
                                   const SamplingOptions& options) {
  batch.adapters = adapters_in(batch.slots, options);
  const ActiveAdapters of_head(batch.adapters);
  return draw(forward(std::move(batch), options), uniforms, sequences);
}

/// Each width gets its own graphs, so it follows the sequences only where that saves work.
int64_t Decoder::page_table_width(const std::vector<Sequence*>& sequences) const {
  if (!model_.cache_layout().has_sparse_attention) {
    return capacity_.pages_per_sequence;
  }
  size_t pages = kLeastPageTableWidth;
  for (const Sequence* sequence : sequences) {
    pages = std::max(pages, sequence->pages.size());
  }
  return std::min(static_cast<int64_t>(std::bit_ceil(pages)), capacity_.pages_per_sequence);
}

void Decoder::step_on_kernels([[maybe_unused]] Step& step,
                              [[maybe_unused]] const SamplingOptions& options) {
  if constexpr (kCudaBuilt) {
    const int64_t rows = padded_batch(std::ssize(step.sequences), model_);
    const int64_t width = page_table_width(step.sequences);
    const Tensor staging = mailbox_->open();
    const StepInputs staged(staging, rows, width);
    staged.pad_all(static_cast<int32_t>(capacity_.all_slots()));
    for (int64_t row = 0; row < std::ssize(step.sequences); ++row) {
      staged.describe(row, *step.sequences[row]);
    }

    await_other_samplers(model_, rows);
    // Under EP, a step's shapes also depend on the largest batch in the group.
    const int64_t key = width << 40 | model_.mesh().lockstep->decode_rows() << 20 | rows;
    const auto fetch = [&] {
      const auto [buffer, tokens] = mailbox_->fetch(rows, StepInputs::size(rows, width));
      const StepInputs inputs(buffer, rows, width);
      return std::pair(inputs.uniforms, ops::Batch{.numerics = model_.numerics(),
                                                   .tokens = tokens,
                                                   .positions = inputs.positions,
                                                   .slots = inputs.slots,
                                                   .page_table = inputs.page_table,
                                                   .rope_shifts = inputs.rope_shifts_for(model_)});
    };
    if (has_steered(step.sequences)) {
      SteeredOutput& output = steered_outputs_[key];
      RowDistributions any;  // these graphs draw nothing
      any.append({}, rows);
      steered_graphs_.run(key, any, options, [&] {
        auto [uniforms, batch] = fetch();
        batch.adapters = adapters_in(batch.slots, options);
        const ActiveAdapters active(batch.adapters);
        output = {batch.slots, uniforms, forward(batch, options)};
      });
      const ActiveAdapters of_head(adapters_in(output.slots, options));
      mailbox_->post(output.slots, draw(output.hidden, output.uniforms, step.sequences));
    } else {
      graphs_.run(key, RowDistributions(step.sequences), options, [&] {
        const auto [uniforms, batch] = fetch();
        mailbox_->post(batch.slots, sample(batch, uniforms, step.sequences, options));
      });
    }
    step.results = staging.narrow(0, 0, 2 * rows).view({2, rows});
    step.done = mailbox_->close();
  }
}

void Decoder::step_as_prefill(Step& step, const SamplingOptions& options) {
  const int32_t placeholder = 0;  // the real tokens are on the device
  std::vector<ops::Span> spans;
  std::vector<float> uniforms;
  for (const Sequence* sequence : step.sequences) {
    spans.push_back(span_of(*sequence, {&placeholder, 1}, sequence->position()));
    uniforms.push_back(sequence->uniform());
  }
  await_other_samplers(model_, std::ssize(spans));
  ops::Batch batch = model_.make_batch(spans);
  batch.tokens = latest_tokens_.gather(0, batch.slots);
  const ops::SampledTokens sampled =
      sample(batch, upload(uniforms, model_.device()), step.sequences, options);
  latest_tokens_.scatter_(0, batch.slots, sampled.tokens);
  step.results = download(as_integers(sampled), step);
}

Step Decoder::launch(std::vector<Sequence*> sequences, const SamplingOptions& options) {
  sort_by_distribution(sequences);
  Step step = {std::move(sequences)};
  if (mailbox_) {
    step_on_kernels(step, options);
  } else {
    step_as_prefill(step, options);
  }
  if (options.keep_routes) {
    step.routes = download(step_routes_.narrow(0, 0, step.results.size(1)), step);
  }
  return step;
}

}  // namespace inphase
