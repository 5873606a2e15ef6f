#include "sample/decoder.h"

#include <bit>

#include "core/device.h"
#include "sample/cached_pass.h"

namespace inphase {
namespace {

RowDistributions distributions_of(const std::vector<Sequence*>& sequences) {
  RowDistributions distributions;
  for (const Sequence* sequence : sequences) {
    distributions.append(sequence->job->distribution, 1);
  }
  return distributions;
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
      cache_(model.cache_layout(), capacity.all_slots(), capacity.pages, model.device()),
      draft_vocabulary_(model) {
  latest_tokens_ =
      at::zeros({capacity.all_slots() + 1}, at::device(model.device()).dtype(at::kInt));
  make_step_buffers();
}

void Decoder::make_step_buffers() {
  const auto integers = latest_tokens_.options();
  const int64_t rows = padded_batch(capacity_.slots, model_);
  step_inputs_ = at::empty({StepInputs::size(rows, capacity_.pages_per_sequence)}, integers);
  step_results_ = at::empty({2 * rows}, integers);
  step_routes_ = empty_routes(model_, rows, model_.device());
  if (model_.has_decode_kernels() && capacity_.backup_slots > 0) {
    draft_checker_ = std::make_unique<DraftChecker>(model_, cache_, draft_vocabulary_, capacity_);
  }
}

void Decoder::grow_to(const CacheCapacity& capacity) {
  if (capacity_.covers(capacity)) {
    return;
  }
  graphs_ = {};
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
  for (const Sequence* sequence : sequences) {
    slots.push_back(sequence->slot);
    tokens.push_back(sequence->latest_token());
  }
  if (!slots.empty()) {
    latest_tokens_.index_copy_(0, upload(slots, model_.device()), upload(tokens, model_.device()));
  }
}

Tensor Decoder::sample(ops::Batch batch, const Tensor& uniforms,
                       const RowDistributions& distributions, const SamplingOptions& options) {
  batch.tokens = latest_tokens_.gather(0, batch.slots);
  const int64_t rows = batch.tokens.size(0);
  Tensor results = step_results_.narrow(0, 0, 2 * rows).view({2, rows});
  if (options.keep_routes) {
    batch.routing.chosen = step_routes_.narrow(0, 0, rows);
  }
  if (const Tensor hidden = run_model(model_, batch, cache_); hidden.defined()) {
    distributions.draw(model_, hidden, uniforms, results);
  } else {
    results.zero_();
  }
  model_.mesh().pp.all_reduce(results);  // from the last stage to all
  latest_tokens_.scatter_(0, batch.slots, results[0]);
  return results;
}

Tensor Decoder::step_on_kernels(const std::vector<Sequence*>& sequences,
                                const SamplingOptions& options) {
  const int64_t rows = padded_batch(std::ssize(sequences), model_);
  const int64_t width = capacity_.pages_per_sequence;
  const Tensor staging =
      at::empty({StepInputs::size(rows, width)}, at::dtype(at::kInt).pinned_memory(true));
  const StepInputs staged(staging, rows, width);
  staged.pad_all(static_cast<int32_t>(capacity_.all_slots()));
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    staged.describe(row, *sequences[row]);
  }
  step_inputs_.narrow(0, 0, staging.size(0)).copy_(staging, /*non_blocking=*/true);

  const RowDistributions distributions = distributions_of(sequences);
  graphs_.run(rows, model_, distributions, options, [&] {
    const StepInputs inputs(step_inputs_, rows, width);
    sample({.numerics = model_.numerics(),
            .positions = inputs.positions,
            .slots = inputs.slots,
            .page_table = inputs.page_table},
           inputs.uniforms, distributions, options);
  });
  return step_results_.narrow(0, 0, 2 * rows).view({2, rows});
}

Tensor Decoder::step_as_prefill(const std::vector<Sequence*>& sequences,
                                const SamplingOptions& options) {
  const int32_t placeholder = 0;  // `sample` takes the real tokens from the device
  std::vector<ops::Span> spans;
  std::vector<float> uniforms;
  for (const Sequence* sequence : sequences) {
    spans.push_back(span_of(*sequence, {&placeholder, 1}, sequence->position()));
    uniforms.push_back(sequence->uniform());
  }
  return sample(model_.make_batch(spans), upload(uniforms, model_.device()),
                distributions_of(sequences), options);
}

Step Decoder::launch(std::vector<Sequence*> sequences, const SamplingOptions& options) {
  sort_by_distribution(sequences);
  const Tensor results = model_.has_decode_kernels() ? step_on_kernels(sequences, options)
                                                     : step_as_prefill(sequences, options);
  const at::Device device = model_.device();
  Step step = {std::move(sequences),
               at::empty(results.sizes(), at::dtype(at::kInt).pinned_memory(device.is_cuda()))};
  step.results.copy_(results, /*non_blocking=*/true);
  if (options.keep_routes) {
    const Tensor routes = step_routes_.narrow(0, 0, results.size(1));
    step.routes = at::empty(routes.sizes(), at::dtype(at::kInt).pinned_memory(device.is_cuda()));
    step.routes.copy_(routes, /*non_blocking=*/true);
  }
  if (device.is_cuda()) {
    step.done = record_event(device);
  }
  return step;
}

}  // namespace inphase
