#pragma once

#include <c10/core/Event.h>

#include <array>
#include <memory>

#include "ops/logits.h"

namespace inphase::ops::cuda {

/// Carries a decode step's inputs to the GPU and its tokens back, inside the step's graph. At most
/// two steps may be under way or unread.
class StepMailbox {
 public:
  /// `latest_tokens` is int32, with one for each slot. `size` is that of the largest inputs.
  StepMailbox(Tensor latest_tokens, int64_t size);

  // On the host, around each step:

  /// The int32 buffer to fill with the step's inputs, which start with the rows' slots.
  Tensor open();

  /// Call once the step is queued. When the returned event has passed, the buffer starts with the
  /// tokens and then the bits of their log-probabilities.
  std::shared_ptr<c10::Event> close();

  // The step's first and last work:

  struct Fetched {
    Tensor inputs;
    Tensor tokens;  // each row's slot's latest
  };
  Fetched fetch(int64_t rows, int64_t size) const;
  void post(const Tensor& slots, const SampledTokens& sampled) const;

 private:
  Tensor latest_tokens_;
  Tensor host_;
  Tensor inputs_;
  Tensor device_turn_;
  int64_t turn_ = 0;
  std::array<std::shared_ptr<c10::Event>, 2> done_;
};

}  // namespace inphase::ops::cuda
