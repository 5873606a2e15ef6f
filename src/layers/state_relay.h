#pragma once

#include "ops/delta_net.h"
#include "parallel/rank_group.h"

namespace inphase {

/// `ops::delta_net` on one rank's rows under CP. The ranks pass on only the conv's last inputs and
/// what their rows do to the state, so the traffic does not grow with a sequence's length.
Tensor delta_net_of_shard(const RankGroup& cp, const Tensor& projected,
                          const ops::DeltaNetWeights& weights, const ops::DeltaNetShape& shape,
                          const ops::Batch& batch);

}  // namespace inphase
