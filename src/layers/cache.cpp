#include "layers/cache.h"

#include "core/device.h"
#include "kernels/chunk.h"

namespace inphase {
namespace {

using kernels::kPageTokens;

int64_t total_bytes(const std::vector<CacheLayout::Entry>& entries) {
  int64_t bytes = 0;
  for (const auto& entry : entries) {
    bytes +=
        c10::multiply_integers(entry.shape) * static_cast<int64_t>(at::elementSize(entry.dtype));
  }
  return bytes;
}

Tensors allocate(const std::vector<CacheLayout::Entry>& entries, int64_t rows, at::Device device) {
  Tensors tensors;
  for (const auto& entry : entries) {
    std::vector<int64_t> shape = entry.shape;
    shape.insert(shape.begin(), rows);
    tensors.push_back(at::empty(shape, at::device(device).dtype(entry.dtype)));
  }
  return tensors;
}

/// Copies blocks of `block_rows` rows within each tensor.
void copy_blocks(const Tensors& tensors, int64_t block_rows, const Copies& copies,
                 at::Device device) {
  if (copies.from.empty()) {
    return;
  }
  const Tensor from = upload(copies.from, device);
  const Tensor to = upload(copies.to, device);
  for (const Tensor& tensor : tensors) {
    const Tensor blocks = tensor.unflatten(0, {tensor.size(0) / block_rows, block_rows});
    blocks.index_copy_(0, to, blocks.index_select(0, from));
  }
}

}  // namespace

size_t CacheLayout::add_per_token(Entry entry) {
  per_token.push_back(std::move(entry));
  return per_token.size() - 1;
}

size_t CacheLayout::add_per_slot(Entry entry) {
  per_slot.push_back(std::move(entry));
  return per_slot.size() - 1;
}

int64_t CacheLayout::page_bytes() const {
  return total_bytes(per_token) * kPageTokens;
}

int64_t CacheLayout::slot_bytes() const {
  return total_bytes(per_slot);
}

Cache::Cache(const CacheLayout& layout, int64_t slots, int64_t pages, at::Device device)
    : device_(device),
      per_token_(allocate(layout.per_token, pages * kPageTokens, device)),
      per_slot_(allocate(layout.per_slot, slots, device)) {}

void Cache::clear_slots(const std::vector<int64_t>& slots) {
  const Tensor indices = upload(slots, device_);
  for (const Tensor& tensor : per_slot_) {
    tensor.index_fill_(0, indices, 0);
  }
}

void Cache::copy_slots(const Copies& copies) {
  copy_blocks(per_slot_, 1, copies, device_);
}

void Cache::copy_pages(const Copies& copies) {
  copy_blocks(per_token_, kPageTokens, copies, device_);
}

}  // namespace inphase
