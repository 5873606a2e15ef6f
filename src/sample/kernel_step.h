#pragma once

#include <c10/core/Event.h>

#include "ops/graphs.h"
#include "sample/draw.h"

// What plain and speculative steps on the decode kernels share.
namespace inphase {

/// Rounds a batch up to one of a few sizes, each of which gets a graph.
int64_t padded_batch(int64_t sequences, const Model& model);

/// The inputs of a decode step, as views of one int32 buffer that one copy brings to the device.
struct StepInputs {
  StepInputs(const Tensor& buffer, int64_t rows, int64_t pages_per_sequence);

  static int64_t size(int64_t rows, int64_t pages_per_sequence) {
    return rows * (4 + pages_per_sequence);
  }

  // On the host:
  void pad_all(int32_t slot) const;
  void describe(int64_t row, const Sequence& sequence, int64_t ahead = 0) const;

  /// Undefined for a model without images, whose kernels then read none.
  Tensor rope_shifts_for(const Model& model) const {
    return model.has_vision() ? rope_shifts : Tensor();
  }

  Tensor slots;
  Tensor positions;
  Tensor uniforms;
  Tensor rope_shifts;
  Tensor page_table;
};

/// A graph reads and writes fixed addresses, and has the options of sampling built in.
class StepGraphs {
 public:
  /// Runs `work` as the graph of this key, or as it is where a graph cannot serve.
  void run(int64_t key, const RowDistributions& distributions, const SamplingOptions& options,
           const std::function<void()>& work);

 private:
  std::unique_ptr<ops::Graphs> graphs_;
  std::tuple<ops::Distribution, bool, Speculation::Method> built_in_;  // the second: `keep_routes`
};

/// Marks what has been queued on a GPU so far.
c10::Event record_event(at::Device device);

}  // namespace inphase
