#include "models/initialize.h"

#include <cmath>

#include "core/random.h"

namespace inphase {
namespace {

void draw(const Tensor& values, const ParameterSpec& spec, double deviation,
          const at::Generator& generator) {
  switch (spec.init) {
    case Init::kNormal:
      values.normal_(0, deviation, generator);
      break;
    case Init::kZeros:
      values.zero_();
      break;
    case Init::kOnes:
      values.fill_(1);
      break;
    case Init::kFanIn: {
      const double bound = 1 / std::sqrt(values.size(-1));
      values.uniform_(-bound, bound, generator);
      break;
    }
    // Together these two give the heads decay horizons from a few tokens to a thousand.
    case Init::kLogDecayRate:
      values.uniform_(1, 16, generator).log_();
      break;
    case Init::kTimeStepBias:
      values.uniform_(std::log(1e-3), std::log(1e-1), generator).exp_().expm1_().log_();
      break;
    // Each row holds consecutive ids, so that a token's experts are distinct.
    case Init::kExpertIds: {
      const Tensor firsts =
          at::randint(spec.id_limit, {values.size(0), 1}, generator, values.options());
      values.copy_((firsts + at::arange(values.size(1), values.options())) % spec.id_limit);
      break;
    }
  }
}

}  // namespace

void initialize_randomly(const Model& model, const SectionRef& ref, uint64_t seed) {
  const double deviation = model.config().text.number("initializer_range", 0.02);
  at::Generator generator = at::globalContext().defaultGenerator(model.device()).clone();
  const Section& section = ref.section();
  const RandomKey random = RandomKey(seed).with(section.name);
  for (const Box& slab : section.slabs()) {
    const std::vector<OwnedShard> shards = ref.shards_within(slab);
    if (shards.empty()) {
      continue;
    }
    const int64_t first = slab.rows.begin;
    generator.set_current_seed((first == 0 ? random : random.with(first)).bits());
    const Tensor values =
        at::empty(slab.shape_in(section.shape), at::device(model.device()).dtype(at::kFloat));
    draw(values, ref.parameter->spec(), deviation, generator);
    for (const OwnedShard& shard : shards) {
      part_of(ref.parameter->owned(), shard.in_owned).write(shard.in_whole.within(slab).of(values));
    }
  }
}

void initialize_adapter(Model& model, uint64_t seed) {
  for (const SectionRef& ref : sections_of(model.parameters())) {
    if (ref.parameter->spec().of_adapter) {
      initialize_randomly(model, ref, seed);
    }
  }
}

}  // namespace inphase
