#pragma once

#include "layers/adapter_layout.h"
#include "layers/row_adapters.h"
#include "models/model.h"

namespace inphase {

/// The adapters that a sampler has on its device. At each site their factors are stacked, so two
/// GEMMs serve a batch however it mixes them: between the two, each row keeps only its own slot's
/// columns. Those are also what a captured decode step reads, so slots are overwritten in place.
class AdapterSlots {
 public:
  AdapterSlots(const Model& model, int64_t most) : model_(model), most_(most) {}

  /// The adapter's slot, which is held until `release`. Nullopt if all are held by others.
  /// `on_move` is called before the stacks move in memory, as they grow in number or in width.
  std::optional<int32_t> acquire(const std::shared_ptr<const FixedAdapter>& adapter,
                                 const std::function<void()>& on_move);
  void release(int32_t slot) { --slots_[slot].holders; }

  /// `slots` is int32 [rows] on the device, with -1 for the base model. Null if there are no slots.
  std::shared_ptr<const RowAdapters> for_rows(const Tensor& slots) const;

 private:
  struct Slot {
    std::shared_ptr<const FixedAdapter> adapter;
    int64_t holders = 0;
    int64_t last_use = 0;
  };

  int64_t slot_width(size_t site) const;
  SiteFactors factors_of(size_t site, int64_t slot) const;
  void make_room(int64_t count, const AdapterLayout& layout, const std::function<void()>& on_move);
  void fill(int64_t slot, const FixedAdapter& adapter) const;

  const Model& model_;
  int64_t most_;
  std::vector<Slot> slots_;
  std::vector<SiteFactors> stacks_;  // by site
  int64_t uses_ = 0;
};

}  // namespace inphase
