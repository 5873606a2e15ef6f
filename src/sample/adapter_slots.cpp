#include "sample/adapter_slots.h"

#include "ops/gemm.h"

namespace inphase {
namespace {

class StackedAdapters : public RowAdapters {
 public:
  StackedAdapters(const std::vector<SiteFactors>& stacks, Tensor is_others, ops::Numerics numerics)
      : stacks_(stacks), is_others_(std::move(is_others)), numerics_(numerics) {}

  Tensor add_to(const Tensor& out, size_t site, const Tensor& x, int64_t first_row) const override {
    const auto& [down, up] = stacks_[site];
    if (down.size(0) == 0) {
      return out;
    }
    const Tensor low = ops::project(x, down, {}, numerics_);
    low.unflatten(1, {is_others_.size(1), -1})
        .masked_fill_(is_others_.narrow(0, first_row, x.size(0)), 0);
    return ops::project(low, up, out, numerics_);
  }

 private:
  const std::vector<SiteFactors>& stacks_;
  Tensor is_others_;  // bool [rows, slots, 1]
  ops::Numerics numerics_;
};

}  // namespace

std::optional<int32_t> AdapterSlots::acquire(const std::shared_ptr<const FixedAdapter>& adapter,
                                             const std::function<void()>& on_move) {
  require(&adapter->layout->sites() == model_.lora().sites.get(),
          "the adapter was made for another model");
  auto slot = std::ranges::find(slots_, adapter, &Slot::adapter);
  if (slot == slots_.end()) {
    const auto need = [](const Slot& each) { return std::pair(each.holders > 0, each.last_use); };
    int64_t count = std::ssize(slots_);
    // Every slot slows every step, so there are never more than were once in use together.
    if (count == 0 || std::ranges::min(slots_, {}, need).holders > 0) {
      if (count == most_) {
        return std::nullopt;
      }
      count = std::min(std::max<int64_t>(2 * count, 1), most_);
    }
    make_room(count, *adapter->layout, on_move);
    slot = std::ranges::min_element(slots_, {}, need);
    slot->adapter = nullptr;  // in case filling fails
    fill(slot - slots_.begin(), *adapter);
    slot->adapter = adapter;
  }
  ++slot->holders;
  slot->last_use = ++uses_;
  return static_cast<int32_t>(slot - slots_.begin());
}

int64_t AdapterSlots::slot_width(size_t site) const {
  return slots_.empty() ? 0 : stacks_[site].down.size(0) / std::ssize(slots_);
}

SiteFactors AdapterSlots::factors_of(size_t site, int64_t slot) const {
  const int64_t width = slot_width(site);
  return {stacks_[site].down.narrow(0, slot * width, width),
          stacks_[site].up.narrow(1, slot * width, width)};
}

/// Grows the stacks to `count` slots that are wide enough for `layout`, and keeps their contents.
void AdapterSlots::make_room(int64_t count, const AdapterLayout& layout,
                             const std::function<void()>& on_move) {
  const AdapterSites& sites = layout.sites();
  const int64_t before = std::ssize(slots_);
  bool fits = count == before;
  for (size_t site = 0; fits && site < sites.size(); ++site) {
    fits = layout.width(site) <= slot_width(site);
  }
  if (fits) {
    return;
  }
  on_move();
  std::vector<SiteFactors> grown;
  for (size_t site = 0; site < sites.size(); ++site) {
    const int64_t kept = slot_width(site);
    const int64_t width = std::max(kept, layout.width(site));
    const Tensor down = at::zeros({count, width, sites[site].inputs}, model_.options());
    const Tensor up = at::zeros({sites[site].outputs, count, width}, model_.options());
    for (int64_t slot = 0; slot < before; ++slot) {
      down[slot].narrow(0, 0, kept).copy_(factors_of(site, slot).down);
      up.select(1, slot).narrow(1, 0, kept).copy_(factors_of(site, slot).up);
    }
    grown.push_back({down.flatten(0, 1), up.flatten(1, 2)});
  }
  stacks_ = std::move(grown);
  slots_.resize(count);
}

void AdapterSlots::fill(int64_t slot, const FixedAdapter& adapter) const {
  const Tensor values = adapter.values.to(model_.options());
  for (size_t site = 0; site < stacks_.size(); ++site) {
    const SiteFactors factors = factors_of(site, slot);
    factors.down.zero_();
    factors.up.zero_();
    adapter.layout->unpack(values, site, factors);
  }
}

std::shared_ptr<const RowAdapters> AdapterSlots::for_rows(const Tensor& slots) const {
  if (slots_.empty()) {
    return nullptr;
  }
  const Tensor all = at::arange(std::ssize(slots_), slots.options());
  return std::make_shared<StackedAdapters>(stacks_, (slots.unsqueeze(1) != all).unsqueeze(2),
                                           model_.numerics());
}

}  // namespace inphase
