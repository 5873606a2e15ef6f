#include "sample/kernel_step.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <bit>

namespace inphase {

int64_t padded_batch(int64_t sequences, const Model& model) {
  if (model.numerics() == ops::Numerics::kExact) {
    sequences = std::max<int64_t>(sequences, 8);  // below, cuBLASLt's unsplit GEMMs are slow
  }
  if (sequences <= 16) {
    return static_cast<int64_t>(std::bit_ceil<uint64_t>(sequences));
  }
  return round_up(sequences, sequences <= 64 ? 16 : 32);
}

StepInputs::StepInputs(const Tensor& buffer, int64_t rows, int64_t pages_per_sequence)
    : slots(buffer.narrow(0, 0, rows)),
      positions(buffer.narrow(0, rows, rows)),
      uniforms(buffer.narrow(0, 2 * rows, rows).view(at::kFloat)),
      rope_shifts(buffer.narrow(0, 3 * rows, rows)),
      page_table(buffer.narrow(0, 4 * rows, rows * pages_per_sequence).view({rows, -1})) {}

void StepInputs::pad_all(int32_t slot) const {
  const int64_t rows = slots.size(0);
  std::fill_n(slots.data_ptr<int32_t>(), rows, slot);
  std::fill_n(positions.data_ptr<int32_t>(), rows, -1);
  std::fill_n(uniforms.data_ptr<float>(), rows, 0.0F);
  std::fill_n(rope_shifts.data_ptr<int32_t>(), rows, 0);
}

void StepInputs::describe(int64_t row, const Sequence& sequence, int64_t ahead) const {
  slots.data_ptr<int32_t>()[row] = sequence.slot;
  positions.data_ptr<int32_t>()[row] = static_cast<int32_t>(sequence.position() + ahead);
  uniforms.data_ptr<float>()[row] = sequence.uniform(ahead);
  rope_shifts.data_ptr<int32_t>()[row] =
      rope_shift(sequence.job->prompt.images, sequence.position());
  std::ranges::copy(sequence.pages, page_table.data_ptr<int32_t>() + row * page_table.size(1));
}

void StepGraphs::run([[maybe_unused]] int64_t key, const RowDistributions& distributions,
                     const SamplingOptions& options, const std::function<void()>& work) {
  const std::optional<ops::Distribution> common = distributions.common();
  if (!options.graphs || !common) {
    work();
  } else if constexpr (kCudaBuilt) {
    const std::tuple wanted(*common, options.keep_routes, options.speculation.method);
    if (!graphs_ || built_in_ != wanted) {
      graphs_ = ops::cuda::make_graphs();
      built_in_ = wanted;
    }
    graphs_->run(key, work);
  }
}

c10::Event record_event(at::Device device) {
  c10::Event event(device.type());
  event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

}  // namespace inphase
