#include "core/transfer.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace inphase {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// The bus carries both directions at once. A process uses one GPU.
c10::Stream transfer_stream(at::Device device, bool to_device) {
  const c10::impl::VirtualGuardImpl backend(device.type());
  static const c10::Stream uploads = backend.getNewStream(device);
  static const c10::Stream downloads = backend.getNewStream(device);
  return to_device ? uploads : downloads;
}

}  // namespace

Tensor zeros_on_host(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  if constexpr (kCudaBuilt) {
    if (device.is_cuda()) {
      return cuda::pinned_zeros(shape, dtype);
    }
  }
  return at::zeros(shape, dtype);
}

Transfer::Transfer(const Tensor& to, const Tensor& from) {
  const at::Device device = to.is_cuda() ? to.device() : from.device();
  if (device.is_cpu()) {
    to.copy_(from);
    return;
  }
  const c10::Stream stream = transfer_stream(device, to.is_cuda());
  c10::Event queued(device.type());
  queued.record(current_stream(device));
  queued.block(stream);
  const c10::StreamGuard guard(stream);
  to_ = to.copy_(from, /*non_blocking=*/true);
  from_ = from;
  done_ = std::make_unique<c10::Event>(device.type());
  done_->record(stream);
}

Transfer& Transfer::operator=(Transfer&& other) noexcept {
  await();
  to_ = std::move(other.to_);
  from_ = std::move(other.from_);
  done_ = std::move(other.done_);
  return *this;
}

void Transfer::finish() {
  if (done_) {
    done_->synchronize();
    done_.reset();
  }
  await();
}

void Transfer::await() noexcept {
  try {
    if (done_) {
      done_->block(current_stream(done_->device()));
    }
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the next launch reports it again
  }
  done_.reset();
  to_ = from_ = Tensor();
}

}  // namespace inphase
