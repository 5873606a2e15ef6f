#include "sample/decoder.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <bit>

#include "core/device.h"
#include "kernels/chunk.h"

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

float next_uniform(const Sequence& sequence) {
  return sequence.random.with(sequence.issued).uniform();
}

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
    uniforms[row] = next_uniform(sequence);
    std::ranges::copy(sequence.pages, page_table + row * inputs.page_table.size(1));
  }
}

ops::Span span_of(const Sequence& sequence, std::span<const int32_t> tokens, int64_t position) {
  return {.tokens = tokens,
          .cached_tokens = static_cast<int32_t>(position),
          .slot = sequence.slot,
          .pages = sequence.pages};
}

/// For `rows` rows of a model with experts.
Tensor empty_routes(const Model& model, int64_t rows, at::Device device) {
  return at::empty({rows, model.config().layers, model.routing().per_token},
                   at::device(device).dtype(at::kInt));
}

void append_routes(const Tensor& routes, Reply& reply) {
  const int32_t* first = routes.const_data_ptr<int32_t>();
  reply.routes.insert(reply.routes.end(), first, first + routes.numel());
}

/// The model's forward pass, which leaves the routes of all stages in `batch.routing.chosen`.
Tensor run_model(const Model& model, const ops::Batch& batch, const Cache& cache) {
  model.mesh().ep.any(true);
  const Tensor& routes = batch.routing.chosen;
  if (routes.defined()) {
    routes.zero_();
  }
  Tensor hidden = model.forward(batch, &cache);
  if (routes.defined()) {
    model.mesh().pp.all_reduce(routes);
  }
  return hidden;
}

}  // namespace

void serve_other_samplers(const Model& model) {
  const at::NoGradGuard no_grad;
  while (model.mesh().ep.any(false)) {
    for (const Mixture* mixture : model.mixtures()) {
      mixture->serve_other_ranks();
    }
  }
}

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
      cache_(model.cache_layout(), capacity.slots, capacity.pages, model.device()) {
  const auto integers = at::device(model.device()).dtype(at::kInt);
  const int64_t rows = padded_rows(capacity.slots, model);
  latest_tokens_ = at::zeros({capacity.slots + 1}, integers);
  step_inputs_ = at::empty({StepInputs::size(rows, capacity.pages_per_sequence)}, integers);
  step_results_ = at::empty({2 * rows}, integers);
  step_routes_ = empty_routes(model, rows, model.device());
}

void Decoder::run_prefill(const std::vector<Piece>& pieces, bool keep_routes) {
  std::vector<ops::Span> spans;
  spans.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    spans.push_back(piece.span);
  }
  ops::Batch batch = model_.make_batch(spans);
  if (!keep_routes) {
    run_model(model_, batch, cache_);
    return;
  }
  const auto rows_of = [&](const Tensor& all, int64_t piece) {
    return all.narrow(0, batch.segments.boundaries[piece], batch.segments.length(piece));
  };

  // A sequence that was preempted keeps the routes that it was sampled with.
  const Tensor given = empty_routes(model_, batch.segments.rows(), at::kCPU).fill_(-1);
  for (int64_t index = 0; index < std::ssize(pieces); ++index) {
    const std::vector<int16_t>& known = pieces[index].group->front()->reply.routes;
    const int64_t first = pieces[index].span.cached_tokens * given.stride(0);
    if (const Tensor own = rows_of(given, index); first < std::ssize(known)) {
      std::copy_n(known.begin() + first, own.numel(), own.data_ptr<int32_t>());
    }
  }
  batch.routing.given = upload(given, model_.device());
  batch.routing.chosen = at::empty_like(batch.routing.given);
  run_model(model_, batch, cache_);

  const Tensor chosen = batch.routing.chosen.cpu();
  for (int64_t index = 0; index < std::ssize(pieces); ++index) {
    for (Sequence* member : *pieces[index].group) {
      if (std::ssize(member->reply.routes) == pieces[index].span.cached_tokens * given.stride(0)) {
        append_routes(rows_of(chosen, index), member->reply);
      }
    }
  }
}

int64_t Decoder::prefill(const std::vector<Siblings>& groups, const SamplingOptions& options) {
  std::vector<Tokens> histories;
  std::vector<int64_t> leader_slots;
  std::vector<int64_t> slots;
  Tokens last_tokens;
  for (const Siblings& group : groups) {
    const Sequence& leader = *group.front();
    Tokens& history = histories.emplace_back(leader.prompt->tokens);
    history.insert(history.end(), leader.reply.tokens.begin(), leader.reply.tokens.end());
    leader_slots.push_back(leader.slot);
    for (const Sequence* member : group) {
      slots.push_back(member->slot);
      last_tokens.push_back(history.back());
    }
    history.pop_back();
  }
  cache_.clear_slots(leader_slots);
  latest_tokens_.index_copy_(0, upload(slots, model_.device()),
                             upload(last_tokens, model_.device()));

  const int64_t alignment = model_.span_alignment();
  const int64_t max_rows = round_up(options.prefill_tokens, alignment);
  std::vector<Piece> pieces;
  int64_t room = max_rows;
  int64_t computed = 0;
  const auto run_spans = [&] {
    if (!pieces.empty()) {
      run_prefill(std::exchange(pieces, {}), options.keep_routes);
    }
    room = max_rows;
  };
  for (size_t index = 0; index < groups.size(); ++index) {
    const std::span<const int32_t> history = histories[index];
    for (int64_t position = 0; position < std::ssize(history);) {
      const int64_t rows = std::min(std::ssize(history) - position, room);
      pieces.push_back({&groups[index], span_of(*groups[index].front(),
                                                history.subspan(position, rows), position)});
      position += rows;
      computed += rows;
      room -= round_up(rows, alignment);
      if (room == 0) {
        run_spans();
      }
    }
  }
  run_spans();
  fork(groups);
  return computed;
}

void Decoder::fork(const std::vector<Siblings>& groups) {
  Copies slots;
  Copies pages;
  for (const Siblings& group : groups) {
    const Sequence& leader = *group.front();
    for (const Sequence* member : std::span(group).subspan(1)) {
      slots.from.push_back(leader.slot);
      slots.to.push_back(member->slot);
      // Full pages are shared, but each member writes on in its own copy of a partial one.
      if (leader.position() % kernels::kPageTokens != 0) {
        pages.from.push_back(leader.pages.back());
        pages.to.push_back(member->pages.back());
      }
    }
  }
  cache_.copy_slots(slots);
  cache_.copy_pages(pages);
}

Tensor Decoder::sample(ops::Batch batch, const Tensor& uniforms, const SamplingOptions& options) {
  const ops::Distribution distribution = options.distribution;
  batch.tokens = latest_tokens_.index_select(0, batch.slots);
  const int64_t rows = batch.tokens.size(0);
  Tensor results = step_results_.narrow(0, 0, 2 * rows).view({2, rows});
  if (options.keep_routes) {
    batch.routing.chosen = step_routes_.narrow(0, 0, rows);
  }
  if (const Tensor hidden = run_model(model_, batch, cache_); hidden.defined()) {
    const Tensor logits = model_.head().logits(hidden);
    auto [tokens, logprobs] = ops::sample_tokens(logits, uniforms, distribution);
    if (model_.numerics() == ops::Numerics::kExact) {
      logprobs = ops::score_tokens(logits, tokens, distribution).logprobs;  // as the trainer will
    }
    at::stack_out(results, {tokens, logprobs.view(at::kInt)});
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
  describe_step(sequences, static_cast<int32_t>(capacity_.slots), {staging, rows, width});
  step_inputs_.narrow(0, 0, staging.size(0)).copy_(staging, /*non_blocking=*/true);

  const auto work = [&] {
    const StepInputs inputs(step_inputs_, rows, width);
    sample({.numerics = model_.numerics(),
            .positions = inputs.positions,
            .slots = inputs.slots,
            .page_table = inputs.page_table},
           inputs.uniforms, options);
  };
  // Not every transport can be captured.
  const Mesh& mesh = model_.mesh();
  if (!options.graphs || mesh.tp.size() * mesh.pp.size() * mesh.ep.size() > 1) {
    work();
  } else if constexpr (kCudaBuilt) {
    const std::pair built_in(options.distribution, options.keep_routes);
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
    uniforms.push_back(next_uniform(*sequence));
  }
  return sample(model_.make_batch(spans), upload(uniforms, model_.device()), options);
}

Step Decoder::launch(std::vector<Sequence*> sequences, const SamplingOptions& options) {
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
