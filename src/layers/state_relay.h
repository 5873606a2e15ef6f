#pragma once

#include "ops/delta_net.h"
#include "parallel/rank_group.h"

namespace inphase {

/// `ops::delta_net` on one rank's rows under CP. Ranks exchange only the conv's halo and an affine
/// summary of their state updates, so the traffic does not grow with sequence length.
Tensor delta_net_of_shard(const RankGroup& cp, const Tensor& projected,
                          const ops::DeltaNetWeights& weights, const ops::DeltaNetShape& shape,
                          const ops::Batch& batch);

}  // namespace inphase
