#include "ops/step_mailbox.h"

#include <ATen/core/CachingHostAllocator.h>

#include "kernels/step_mailbox.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

kernels::Mailbox describe_mailbox(const Tensor& host, const Tensor& turn,
                                  const Tensor& latest_tokens, int64_t rows) {
  return {host.data_ptr<int32_t>(), host.stride(0), pointer<int32_t>(turn),
          pointer<int32_t>(latest_tokens), narrow_int(rows)};
}

}  // namespace

StepMailbox::StepMailbox(Tensor latest_tokens, int64_t size)
    : latest_tokens_(std::move(latest_tokens)),
      host_(at::empty({2, round_up(size, 4)}, at::dtype(at::kInt).pinned_memory(true))),
      inputs_(empty(latest_tokens_, {host_.size(1)})),
      device_turn_(at::zeros({1}, latest_tokens_.options())) {}

Tensor StepMailbox::open() {
  if (const auto& done = done_.at(turn_)) {
    done->synchronize();  // only a step that was abandoned can still be running
  }
  return host_[turn_];
}

std::shared_ptr<c10::Event> StepMailbox::close() {
  const c10::Stream current = c10::cuda::getCurrentCUDAStream();
  // So that the memory is not reused under a running step, should the mailbox go first.
  at::getHostAllocator(at::kCUDA)->record_event(host_.data_ptr(),
                                                host_.storage().data_ptr().get_context(), current);
  auto done = std::make_shared<c10::Event>(at::kCUDA);
  done->record(current);
  done_.at(std::exchange(turn_, 1 - turn_)) = done;
  return done;
}

StepMailbox::Fetched StepMailbox::fetch(int64_t rows, int64_t size) const {
  const Tensor tokens = empty(inputs_, {rows});
  kernels::fetch_step_inputs(describe_mailbox(host_, device_turn_, latest_tokens_, rows), size,
                             pointer<int32_t>(inputs_), pointer<int32_t>(tokens), stream());
  return {inputs_, tokens};
}

void StepMailbox::post(const Tensor& slots, const SampledTokens& sampled) const {
  kernels::post_step_results(describe_mailbox(host_, device_turn_, latest_tokens_, slots.size(0)),
                             pointer<int32_t>(slots), pointer<int32_t>(sampled.tokens),
                             pointer(sampled.logprobs), stream());
}

}  // namespace inphase::ops::cuda
