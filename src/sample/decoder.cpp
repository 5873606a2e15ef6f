#include "sample/decoder.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <bit>

#include "core/device.h"
#include "sample/cached_pass.h"

namespace inphase {
namespace {

/// Rounds a batch up to one of a few sizes, each of which gets a graph.
int64_t padded_rows(int64_t rows, const Model& model) {
  if (model.numerics() == ops::Numerics::kExact) {
    rows = std::max<int64_t>(rows, 8);  // below this, cuBLASLt's unsplit products are slow
  }
  if (rows <= 16) {
    return static_cast<int64_t>(std::bit_ceil<uint64_t>(rows));
  }
  return round_up(rows, rows <= 64 ? 16 : 32);
}

/// The inputs of a decode step, as views of one int32 buffer that one copy brings to the device.
struct StepInputs {
  StepInputs(const Tensor& buffer, int64_t rows, int64_t pages_per_sequence)
      : slots(buffer.narrow(0, 0, rows)),
        positions(buffer.narrow(0, rows, rows)),
        uniforms(buffer.narrow(0, 2 * rows, rows).view(at::kFloat)),
        page_table(buffer.narrow(0, 3 * rows, rows * pages_per_sequence).view({rows, -1})) {}

  static int64_t size(int64_t rows, int64_t pages_per_sequence) {
    return rows * (3 + pages_per_sequence);
  }

  Tensor slots;
  Tensor positions;
  Tensor uniforms;
  Tensor page_table;
};

void describe_step(const std::vector<Sequence*>& sequences, int32_t padding_slot,
                   const StepInputs& inputs) {
  auto* slots = inputs.slots.data_ptr<int32_t>();
  auto* positions = inputs.positions.data_ptr<int32_t>();
  auto* uniforms = inputs.uniforms.data_ptr<float>();
  auto* page_table = inputs.page_table.data_ptr<int32_t>();
  for (int64_t row = 0; row < inputs.slots.size(0); ++row) {
    if (row >= std::ssize(sequences)) {
      slots[row] = padding_slot;
      positions[row] = -1;
      uniforms[row] = 0;
      continue;
    }
    const Sequence& sequence = *sequences[row];
    slots[row] = sequence.slot;
    positions[row] = static_cast<int32_t>(sequence.position());
    uniforms[row] = sequence.uniform();
    std::ranges::copy(sequence.pages, page_table + row * inputs.page_table.size(1));
  }
}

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
      cache_(model.cache_layout(), capacity.all_slots(), capacity.pages, model.device()) {
  const auto integers = at::device(model.device()).dtype(at::kInt);
  const int64_t rows = padded_rows(capacity.slots, model);
  latest_tokens_ = at::zeros({capacity.all_slots() + 1}, integers);
  step_inputs_ = at::empty({StepInputs::size(rows, capacity.pages_per_sequence)}, integers);
  step_results_ = at::empty({2 * rows}, integers);
  step_routes_ = empty_routes(model, rows, model.device());
}

void Decoder::take_over(const std::vector<Sequence*>& sequences) {
  std::vector<int64_t> slots;
  Tokens tokens;
  for (const Sequence* sequence : sequences) {
    slots.push_back(sequence->slot);
    tokens.push_back(sequence->tokens(sequence->position(), sequence->position() + 1).front());
  }
  if (!slots.empty()) {
    latest_tokens_.index_copy_(0, upload(slots, model_.device()), upload(tokens, model_.device()));
  }
}

Tensor Decoder::sample(ops::Batch batch, const Tensor& uniforms,
                       const RowDistributions& distributions, const SamplingOptions& options) {
  batch.tokens = latest_tokens_.index_select(0, batch.slots);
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
  latest_tokens_.index_copy_(0, batch.slots.to(at::kLong), results[0]);
  return results;
}

Tensor Decoder::step_on_kernels(const std::vector<Sequence*>& sequences,
                                const SamplingOptions& options) {
  const int64_t rows = padded_rows(std::ssize(sequences), model_);
  const int64_t width = capacity_.pages_per_sequence;
  const Tensor staging =
      at::empty({StepInputs::size(rows, width)}, at::dtype(at::kInt).pinned_memory(true));
  describe_step(sequences, static_cast<int32_t>(capacity_.all_slots()), {staging, rows, width});
  step_inputs_.narrow(0, 0, staging.size(0)).copy_(staging, /*non_blocking=*/true);

  const RowDistributions distributions = distributions_of(sequences);
  const std::optional<ops::Distribution> common = distributions.common();
  const auto work = [&] {
    const StepInputs inputs(step_inputs_, rows, width);
    sample({.numerics = model_.numerics(),
            .positions = inputs.positions,
            .slots = inputs.slots,
            .page_table = inputs.page_table},
           inputs.uniforms, distributions, options);
  };
  // Not every transport can be captured.
  const Mesh& mesh = model_.mesh();
  if (!options.graphs || !common || mesh.tp.size() * mesh.pp.size() * mesh.ep.size() > 1) {
    work();
  } else if constexpr (kCudaBuilt) {
    const std::pair built_in(*common, options.keep_routes);
    if (!graphs_ || graphs_options_ != built_in) {
      graphs_ = ops::cuda::make_graphs();
      graphs_options_ = built_in;
    }
    graphs_->run(rows, work);
  }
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
    step.done.emplace(device.type());
    step.done->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }
  return step;
}

}  // namespace inphase
