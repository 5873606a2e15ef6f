#pragma once

#include "layers/parameter.h"

namespace inphase {

/// Rows of a section that this rank owns.
struct OwnedShard {
  Box in_whole;  // in the checkpoint's tensor
  Box in_owned;  // in any tensor that is shaped like the parameter's owned rows
};

/// Reads a block of a checkpoint's tensor, in any floating-point dtype.
using BoxSource = std::function<Tensor(const Box& box)>;

/// A section of a parameter, which is the unit that checkpoints store.
struct SectionRef {
  Parameter* parameter;
  size_t index;

  const Section& section() const { return parameter->spec().sections[index]; }
  std::vector<OwnedShard> shards() const { return shards_among(parameter->owned_rows()); }

  /// The shards that a rank would have if it owned these rows of the parameter.
  std::vector<OwnedShard> shards_among(Range owned) const;

  /// What this rank owns of a box of the checkpoint's tensor.
  std::vector<OwnedShard> shards_within(const Box& box) const;

  /// Whether this rank is the designated owner of its shards. Those of all first holders cover the
  /// tensor exactly once.
  bool is_first_holder() const;

  /// Sets the owned masters. `Parameter::publish` must follow.
  void load(const BoxSource& source) const;
  void load(const Tensor& whole) const;

  /// Reads the float32 masters. It requires a single rank.
  Tensor read(const Box& box) const { return read(parameter->masters(), box); }
  Tensor read() const { return read(Box::all_of(section().shape)); }

  /// Reads this section from any tensor that is shaped like the parameter.
  Tensor read(const ops::MasterWeights& owned, const Box& box) const;
};

std::vector<SectionRef> sections_of(Parameters& parameters);

ops::MasterWeights part_of(const ops::MasterWeights& weights, const Box& box);

/// Appends the parts of a section's gradient that this rank counts towards the whole one's norm.
void add_counted_grads(const SectionRef& ref, Tensors& grads);
Tensor norms_of(Tensors grads, at::Device device);

}  // namespace inphase
