#include "layers/cache.h"

#include "core/device.h"
#include "kernels/chunk.h"
#include "ops/copy_blocks.h"

namespace inphase {
namespace {

using kernels::kPageTokens;

/// The bytes of one page if `tokens` is kPageTokens, or of one slot if it is 1.
int64_t total_bytes(const std::vector<CacheLayout::Entry>& entries, int64_t tokens) {
  int64_t bytes = 0;
  for (const auto& entry : entries) {
    bytes += tokens / entry.tokens_per_row * c10::multiply_integers(entry.shape) *
             static_cast<int64_t>(at::elementSize(entry.dtype));
  }
  return bytes;
}

Tensors allocate(const std::vector<CacheLayout::Entry>& entries, int64_t tokens,
                 at::Device device) {
  Tensors tensors;
  for (const auto& entry : entries) {
    std::vector<int64_t> shape = entry.shape;
    shape.insert(shape.begin(), tokens / entry.tokens_per_row);
    tensors.push_back(at::empty(shape, at::device(device).dtype(entry.dtype)));
  }
  return tensors;
}

void clear_rows(const Tensors& tensors, const std::vector<int64_t>& rows, at::Device device) {
  if (rows.empty()) {
    return;
  }
  const Tensor indices = upload(rows, device);
  for (const Tensor& tensor : tensors) {
    tensor.index_fill_(0, indices, 0);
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

CacheLayout CacheLayout::with_rings_of(int64_t pages) const {
  CacheLayout cut = *this;
  for (Entry& entry : cut.per_slot) {
    if (entry.is_ring) {
      entry.shape.front() = std::min(entry.shape.front() / kPageTokens, pages) * kPageTokens;
    }
  }
  return cut;
}

int64_t CacheLayout::page_bytes() const {
  return total_bytes(per_token, kPageTokens);
}

int64_t CacheLayout::slot_bytes() const {
  return total_bytes(per_slot, 1);
}

Cache::Cache(const CacheLayout& layout, int64_t slots, int64_t pages, at::Device device)
    : device_(device),
      slots_(slots),
      pages_(pages),
      per_token_(allocate(layout.per_token, pages * kPageTokens, device)),
      per_slot_(allocate(layout.per_slot, slots, device)) {
  for (size_t index = 0; index < per_slot_.size(); ++index) {
    if (layout.per_slot[index].is_scratch) {
      scratch_.push_back(per_slot_[index]);
    }
  }
}

void Cache::clear_slots(const std::vector<int64_t>& slots) {
  clear_rows(per_slot_, slots, device_);
}

void Cache::restore_slots(const Copies& copies) {
  copy_slots(copies);
  clear_rows(scratch_, copies.to, device_);
}

void Cache::copy_slots(const Copies& copies) {
  ops::copy_blocks(per_slot_, slots_, copies.from, copies.to);
}

void Cache::grow_to(int64_t pages) {
  if (pages <= pages_) {
    return;
  }
  for (Tensor& tensor : per_token_) {
    std::vector<int64_t> shape = tensor.sizes().vec();
    shape.front() = shape.front() / pages_ * pages;
    const Tensor larger = at::empty(shape, tensor.options());
    larger.narrow(0, 0, tensor.size(0)).copy_(tensor);
    tensor = larger;
    release_cached_memory(device_);
  }
  pages_ = pages;
}

void Cache::copy_pages(const Copies& copies) {
  ops::copy_blocks(per_token_, pages_, copies.from, copies.to);
}

}  // namespace inphase
