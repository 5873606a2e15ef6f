#include "layers/branch_ends.h"

namespace inphase {

BranchEnds::BranchEnds(const RmsNorm& norm, const Tensor& hidden, NormRelay* relay)
    : norm_(&norm),
      relay_(relay),
      begun_(relay != nullptr ? std::exchange(relay->begun, {}) : ops::SplitNorm()),
      ends_(begun_.weighted.defined() ? ops::NormResult{{}, hidden} : norm.forward(hidden)) {}

const Tensor& BranchEnds::normed() {
  if (!ends_.normed.defined()) {
    ends_.normed = norm_->forward(ends_.residual).normed;
  }
  return ends_.normed;
}

bool BranchEnds::finishes_norm(const Linear& layer) const {
  return begun_.weighted.defined() && layer.is_skinny(begun_.weighted);
}

Tensor BranchEnds::enter(const Linear& layer) {
  return finishes_norm(layer) ? layer.forward_skinny(begun_.weighted, {.finished_norm = &begun_})
                              : layer.forward(normed());
}

Tensor BranchEnds::enter_gated(const Linear& layer) {
  return finishes_norm(layer) && layer.fits_skinny_swiglu()
             ? layer.forward_skinny(begun_.weighted, {.swiglu = true, .finished_norm = &begun_})
             : layer.forward_gated(normed());
}

Tensor BranchEnds::leave(const Linear& layer, const Tensor& x) {
  if (only_records_) {
    return layer.record_only(x, residual());
  }
  return layer.is_skinny(x)
             ? layer.forward_skinny(x, {.residual = residual(), .begun_norm = next_norm()})
             : layer.forward(x, residual());
}

ops::SplitNorm* BranchEnds::next_norm() {
  if (relay_ == nullptr || relay_->next == nullptr) {
    return nullptr;
  }
  relay_->begun = relay_->next->split();
  return &relay_->begun;
}

}  // namespace inphase
