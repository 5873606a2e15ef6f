#include "layers/reshard.h"

#include "layers/gathered.h"
#include "layers/sections.h"

namespace inphase {
namespace {

/// Some boxes of a checkpoint's tensor, and the tensor that holds them.
struct Pieces {
  std::vector<OwnedShard> shards;
  Tensor values;
};

Pieces pieces_of(const SectionRef& ref, const Tensor& value) {
  return {ref.shards_among({0, value.size(0)}), value};
}

void copy_common(const Pieces& from, const Pieces& to) {
  for (const OwnedShard& source : from.shards) {
    for (const OwnedShard& target : to.shards) {
      if (const Box common = source.in_whole.meet(target.in_whole); common.area() > 0) {
        common.within(target.in_whole)
            .of(target.in_owned.of(to.values))
            .copy_(common.within(source.in_whole).of(source.in_owned.of(from.values)));
      }
    }
  }
}

/// The number of adjacent ranks that hold the whole section between them.
int64_t spread_of(const SectionRef& ref) {
  const Mesh& mesh = ref.parameter->mesh();
  return ref.section().split.ranges.empty()
             ? 1
             : mesh.tp.size() * (ref.parameter->spec().of_experts ? mesh.ep.size() : 1);
}

void copy_section(const SectionRef& from, const SectionRef& to, const Tensor& value) {
  const Pieces source = pieces_of(from, from.parameter->value());
  const Pieces target = pieces_of(to, value);
  const int64_t spread = spread_of(from);
  if (spread == 1 || spread == spread_of(to)) {
    copy_common(source, target);
    return;
  }
  // This rank's new part is with a neighbour. One rank sets each element, and the rest add zeros.
  const RankGroup group = to.parameter->mesh().tp.named("weights");
  const bool sets = group.rank() < spread && group.rank() % from.section().split.copies == 0;
  for (const Box& slab : from.section().slabs()) {
    const Pieces whole = {{{slab, slab.within(slab)}},
                          at::zeros(slab.shape_in(from.section().shape), value.options())};
    if (sets) {
      copy_common(source, whole);
    }
    group.all_reduce(whole.values);
    copy_common(whole, target);
  }
}

}  // namespace

void reshard(Parameters& from, Parameters& to) {
  std::map<std::string, SectionRef> sources;
  for (const SectionRef& ref : sections_of(from)) {
    sources.emplace(ref.section().name, ref);
  }
  for (Parameter& parameter : to) {
    const std::vector<Section>& sections = parameter.spec().sections;
    Unit needed;
    for (const Section& section : sections) {
      needed.push_back(sources.at(section.name).parameter);
    }
    const Gathered gathered(needed);
    const Tensor value = at::zeros(parameter.spec().shape, parameter.options());
    for (size_t index = 0; index < sections.size(); ++index) {
      copy_section(sources.at(sections[index].name), {&parameter, index}, value);
    }
    parameter.hold(value);
  }
}

}  // namespace inphase
