#include "checkpoint/live_weights.h"

#include "checkpoint/export.h"

namespace inphase {
namespace {

/// Omits the adapter's sections.
std::map<std::string, SectionRef> sections_by_name(Model& model) {
  std::map<std::string, SectionRef> refs;
  for (const SectionRef& ref : sections_of(model.parameters())) {
    if (!ref.parameter->spec().of_adapter) {
      refs.emplace(ref.section().name, ref);
    }
  }
  return refs;
}

void require_wide_weights(const Model& model) {
  require(std::ranges::none_of(model.parameters(), &Parameter::is_packed),
          "this model's weights are held quantised, so it cannot take new ones; start it with "
          "--widen-weights");
}

/// Each element has exactly one first holder, so an all-reduce assembles the box.
Tensor gather(const Model& model, const Section& section, const Box& box, const SectionRef* own) {
  Tensor values = at::zeros(box.shape_in(section.shape), model.options().dtype(at::kFloat));
  if (own != nullptr && own->is_first_holder()) {
    for (const OwnedShard& shard : own->shards_within(box)) {
      shard.in_whole.within(box).of(values).copy_(
          part_of(own->parameter->owned(), shard.in_owned).read());
    }
  }
  model.mesh().world.named("weights").all_reduce(values);
  return values;
}

}  // namespace

WeightSnapshot::WeightSnapshot(Model& model, const ModelFolder& source)
    : source_(source), is_float32_(model.options().dtype() == at::kFloat) {
  require(!source.config().tied_head || !model.lora().adapts(kHeadModule),
          "engines do not go with an adapter on a head that is tied to the embedding");
  const std::map<std::string, SectionRef> own = sections_by_name(model);
  const WeightSource merged = model.lora().rank > 0 ? weights_of(model, source) : nullptr;
  const auto whole = source.declare({.dtype = model.options().dtype().toScalarType(),
                                     .tuning = Tuning::with_mtp_head(model.mtp_head() != nullptr)});
  for (const auto& [name, ref] : sections_by_name(*whole)) {
    const Section& section = ref.section();
    const bool keeps = model.mesh().world.is_first();
    if (keeps) {
      tensors_[name] = at::empty(section.shape, ref.parameter->options().device(at::kCPU));
    }
    for (const Box& slab : section.slabs()) {
      const Tensor values =
          merged ? merged(section, slab)
                 : gather(model, section, slab, own.contains(name) ? &own.at(name) : nullptr);
      if (keeps) {
        slab.of(tensors_[name])
            .copy_(ops::round_weights(values, source.precision_of(*ref.parameter)));
      }
    }
  }
}

void WeightSnapshot::export_to(const Path& destination) const {
  const auto read = [&](const Section& section, const Box& box) {
    return box.of(tensors_.at(section.name)).to(at::kFloat);
  };
  export_model(source_, read, destination,
               {.dtype = is_float32_ ? "float32" : "bfloat16",
                .replace = true,
                .has_mtp_head = tensors_.contains(kMtpTensor),
                .vectors_in_float32 = true});
}

void reload_weights(Model& model, const ModelFolder& folder) {
  require_wide_weights(model);
  std::map<std::string, SectionRef> refs = sections_by_name(model);
  if (!folder.has_vision_tower()) {  // the folder is of the language model alone
    std::erase_if(refs, [](const auto& entry) { return entry.first.starts_with(kVisionPrefix); });
  }
  const WeightSource stored = folder.stored_weights();
  // Reading everything first leaves the model as it was if any tensor is refused.
  for (const auto& [name, ref] : refs) {
    stored(ref.section(), Box::all_of(ref.section().shape));
  }
  folder.open_tables(model);
  for (const auto& [name, ref] : refs) {
    const Section& section = ref.section();
    ref.load([&](const Box& box) { return stored(section, box); });
  }
  model.parameters().publish();
}

void replace_weights(Model& model, const std::map<std::string, Tensor>& tensors) {
  require_wide_weights(model);
  const std::map<std::string, SectionRef> refs = sections_by_name(model);
  for (const auto& [name, values] : tensors) {
    const auto found = refs.find(name);
    if (found == refs.end()) {
      require(name.starts_with("mtp."), "the model has no tensor ", name);
      continue;
    }
    const at::IntArrayRef shape = found->second.section().shape;
    require(values.sizes() == shape, name, " has the shape ", values.sizes(),
            ", but the model's is ", shape);
    require_finite(values, "the new weights", name);
  }
  for (const auto& [name, ref] : refs) {
    if (tensors.contains(name)) {
      ref.load(tensors.at(name));
    }
  }
  model.parameters().publish();
}

}  // namespace inphase
