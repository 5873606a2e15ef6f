#pragma once

#include "checkpoint/model_folder.h"
#include "layers/gathered.h"
#include "sample/sampler.h"

namespace inphase {

/// A loaded model with the folder that it came from, and a sampler of its live weights.
struct Policy {
  Policy(ModelFolder source, const LoadOptions& options);

  /// Its replicas are those that share out the prompts.
  const Mesh& sampling_mesh() const { return sampler.model().mesh(); }

  /// Makes a model that was loaded for text take images too, with a frozen tower.
  void load_vision_tower();

  ModelFolder folder;
  std::unique_ptr<Model> model;

  /// The same model in the sampler's own layout, if it has one. It has values only while a
  /// `SamplingWeights` lives.
  std::unique_ptr<Model> resharded;
  Sampler sampler;
};

/// Under FSDP, holds the weights that the sampler needs, and frees them and its cache on
/// destruction. All ranks must make one together. In other layouts it does nothing.
class SamplingWeights {
 public:
  explicit SamplingWeights(Policy& policy);
  SamplingWeights(const SamplingWeights&) = delete;
  SamplingWeights& operator=(const SamplingWeights&) = delete;
  ~SamplingWeights();

 private:
  SamplingWeights(Policy& policy, const Unit& gathered) : policy_(policy), gathered_(gathered) {}

  Policy& policy_;
  Gathered gathered_;
};

}  // namespace inphase
