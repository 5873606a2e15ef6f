#include "layers/sections.h"

namespace inphase {

std::vector<OwnedShard> SectionRef::shards_among(Range owned) const {
  const Split& split = section().split;
  Box place = section().place();
  Box whole = Box::all_of(section().shape);
  if (split.by_columns) {
    whole.columns = split.ranges.front();
  }
  const bool all_rows = split.by_columns || split.ranges.empty();

  std::vector<OwnedShard> shards;
  for (const Range& run : all_rows ? std::vector{whole.rows} : split.ranges) {
    place.rows.size = run.size;
    if (const Range rows = place.rows.meet(owned); rows.size > 0) {
      shards.push_back({{{run.begin + rows.begin - place.rows.begin, rows.size}, whole.columns},
                        {{rows.begin - owned.begin, rows.size}, place.columns}});
    }
    place.rows.begin += run.size;
  }
  return shards;
}

std::vector<OwnedShard> SectionRef::shards_within(const Box& box) const {
  std::vector<OwnedShard> parts;
  for (const auto& [in_whole, in_owned] : shards()) {
    if (const Box common = in_whole.meet(box); common.area() > 0) {
      Box place = common.within(in_whole);
      place.rows.begin += in_owned.rows.begin;
      place.columns.begin += in_owned.columns.begin;
      parts.push_back({common, place});
    }
  }
  return parts;
}

bool SectionRef::is_first_holder() const {
  const Mesh& mesh = parameter->mesh();
  return mesh.tp.rank() % section().split.holders(mesh.tp) == 0 &&
         (parameter->is_sharded() || parameter->replicas().is_first()) &&
         (!parameter->spec().on_both_ends || mesh.pp.is_first());
}

void SectionRef::load(const BoxSource& source) const {
  for (const OwnedShard& shard : shards()) {
    part_of(parameter->owned(), shard.in_owned).write(source(shard.in_whole));
  }
}

void SectionRef::load(const Tensor& whole) const {
  load([&](const Box& box) { return box.of(whole); });
}

Tensor SectionRef::read(const ops::MasterWeights& owned, const Box& box) const {
  require(parameter->mesh().world.size() == 1,
          "this model is spread over several ranks; export its checkpoint instead");
  Tensor values = at::empty(box.shape_in(section().shape), owned.value.options().dtype(at::kFloat));
  for (const OwnedShard& shard : shards_within(box)) {
    shard.in_whole.within(box).of(values).copy_(part_of(owned, shard.in_owned).read());
  }
  return values;
}

std::vector<SectionRef> sections_of(Parameters& parameters) {
  std::vector<SectionRef> sections;
  for (Parameter& parameter : parameters) {
    for (size_t index = 0; index < parameter.spec().sections.size(); ++index) {
      sections.push_back({&parameter, index});
    }
  }
  return sections;
}

void add_counted_grads(const SectionRef& ref, Tensors& grads) {
  if (ref.is_first_holder()) {
    for (const OwnedShard& shard : ref.shards()) {
      grads.push_back(shard.in_owned.of(ref.parameter->owned_grad()).contiguous());
    }
  }
}

Tensor norms_of(Tensors grads, at::Device device) {
  grads.push_back(at::zeros({1}, at::device(device).dtype(at::kFloat)));  // the list may be empty
  // The CPU's float32 norm adds in sequence, and loses digits on a large tensor.
  return at::stack(at::_foreach_norm(grads, 2, device.is_cpu() ? at::kDouble : at::kFloat));
}

ops::MasterWeights part_of(const ops::MasterWeights& weights, const Box& box) {
  return {box.of(weights.value), weights.low_bits.defined() ? box.of(weights.low_bits) : Tensor()};
}

}  // namespace inphase
