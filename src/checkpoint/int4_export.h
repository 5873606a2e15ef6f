#pragma once

#include "checkpoint/export.h"

// The `pack-quantized` format of compressed-tensors.
namespace inphase {

/// The packed tensors of the linear layer `module`. `box` gives its shape, and `read` its masters.
std::vector<PendingTensor> int4_tensors(const std::string& module, const Box& box,
                                        const std::function<Tensor()>& read,
                                        const Int4Training& training);

/// The `quantization_config` of a folder in which the modules `plain` are not quantised.
Json int4_config(const std::vector<std::string>& plain, const Int4Training& training);

/// The weights of a model from `source`, with the values that such a run computes with.
WeightSource rounded_to_int4(WeightSource weights, const ModelFolder& source,
                             const Int4Training& training);

}  // namespace inphase
