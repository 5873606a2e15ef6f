#include "rl/policy.h"

#include "layers/reshard.h"

namespace inphase {
namespace {

std::unique_ptr<Model> declare_for_sampler(const ModelFolder& folder, const Model& model,
                                           LoadOptions options) {
  if (!model.mesh().sampler) {
    return nullptr;
  }
  using Format = ops::Quantisation::Format;
  const Format format = options.tuning.quantisation.format;
  require(format != Format::kFp8 && format != Format::kMxFp8,
          "--sampler-tp does not go with FP8, whose blocks would differ from those of training");
  options.lora = model.lora();
  options.mesh = *model.mesh().sampler;
  options.tuning.has_mtp_head = false;  // TP does not speculate
  options.freezing = {};
  auto declared = folder.declare(options);
  folder.open_tables(*declared);
  return declared;
}

}  // namespace

Policy::Policy(ModelFolder source, const LoadOptions& options)
    : folder(std::move(source)),
      model(folder.load(options)),
      resharded(declare_for_sampler(folder, *model, options)),
      sampler(resharded ? *resharded : *model) {}

void Policy::load_vision_tower() {
  if (model->has_vision()) {
    return;
  }
  sampler.release();  // its graphs were captured for text alone
  folder.load_vision_tower(*model);
  if (resharded) {
    resharded->add_frozen_vision_tower();
  }
}

// With delegation, the destructor also runs if this body throws.
SamplingWeights::SamplingWeights(Policy& policy)
    : SamplingWeights(policy, policy.resharded ? Unit() : policy.model->parameters().all()) {
  if (policy.resharded) {
    reshard(policy.model->parameters(), policy.resharded->parameters());
  }
}

SamplingWeights::~SamplingWeights() {
  if (policy_.resharded) {
    for (Parameter& parameter : policy_.resharded->parameters()) {
      parameter.let_go();
    }
  }
  if (policy_.model->mesh().layout.fsdp) {
    policy_.sampler.release();  // its graphs have the weights' addresses built in
  }
}

}  // namespace inphase
