#pragma once

#include "parallel/rank_group.h"

// Reduces named numbers over a group, in which a rank may lack any of the names. The names travel
// once, and not from every rank.
namespace inphase {

using Metrics = std::map<std::string, double>;

Metrics sum_over(const RankGroup& group, const Metrics& own);

/// For numbers that are not negative.
Metrics greatest_over(const RankGroup& group, const Metrics& own);

}  // namespace inphase
