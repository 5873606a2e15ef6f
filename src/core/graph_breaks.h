#pragma once

#include <functional>

namespace inphase {

/// Takes a launch that must stay out of the CUDA graph which is being captured. The graph is cut in
/// two at that point, and every replay calls the launch between the parts.
using GraphBreak = std::function<void(std::function<void()> launch)>;

/// Set only while this thread captures a graph.
inline thread_local GraphBreak break_graph;

}  // namespace inphase
