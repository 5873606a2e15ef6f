#pragma once

#include "core/types.h"

namespace inphase::ops {

/// Runs of consecutive rows in a packed tensor, described for the host and for kernels.
struct Segments {
  Segments() = default;

  /// `edges` starts at 0 and never falls; segment i is rows [edges[i], edges[i + 1]).
  Segments(std::vector<int32_t> edges, at::Device device);

  int64_t count() const { return std::ssize(boundaries) - 1; }
  int64_t rows() const { return boundaries.back(); }
  int64_t length(int64_t segment) const { return boundaries[segment + 1] - boundaries[segment]; }

  std::vector<int32_t> boundaries = {0};
  int64_t max_length = 0;

  // On a GPU only, all int32.
  Tensor device_boundaries;  // [segments + 1]
  Tensor chunks;             // [chunks, 4]: each a kernels::Chunk
  Tensor first_chunks;       // [segments + 1]: where each segment's chunks start
};

/// Segments of similar length, padded on the right to one rectangle. Reference ops work on these,
/// so that they need neither a loop over segments nor much padding.
struct PaddedGroup {
  std::vector<int64_t> members;
  Tensor rows;   // [members, longest]: packed rows; padding points at row 0
  Tensor valid;  // [members, longest]: false on padding

  /// [rows, ...] to [members, longest, ...].
  Tensor gather(const Tensor& packed) const;
};

PaddedGroup pad_segments(const Segments& segments, std::vector<int64_t> members, at::Device device,
                         int64_t length_multiple = 1);

/// Sorts the segments into groups whose lengths are within a factor of two.
std::vector<std::vector<int64_t>> group_by_length(const Segments& segments);

/// The inverse of gathering: one [members, longest, ...] tensor for each group to [rows, ...].
Tensor unpad(const Segments& segments, const std::vector<PaddedGroup>& groups,
             const Tensors& padded);

}  // namespace inphase::ops
