#pragma once

#include "parallel/rank_group.h"

// NCCL connects two ranks when a collective first needs them, which blocks, and takes GPU memory
// outside torch's allocator. These run each collective once, on messages of `bytes`, so that all
// of that has happened before free memory is shared out among caches and activations.
namespace inphase {

/// All-reduce, all-gather and reduce-scatter.
void connect_collectives(const RankGroup& group, at::Device device, int64_t bytes);

/// This takes buffers for every pair of ranks, so it is only for the groups that need it.
void connect_all_to_all(const RankGroup& group, at::Device device, int64_t bytes);

/// Sends in both directions between neighbours, and between the first rank and the last.
void connect_pipeline(const RankGroup& group, at::Device device, int64_t bytes);

}  // namespace inphase
