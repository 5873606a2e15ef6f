#include "ops/segments.h"

#include <algorithm>
#include <numeric>

#include "core/device.h"
#include "kernels/chunk.h"

namespace inphase::ops {

Segments::Segments(std::vector<int32_t> edges, at::Device device) : boundaries(std::move(edges)) {
  for (int64_t segment = 0; segment < count(); ++segment) {
    max_length = std::max(max_length, length(segment));
  }
  if (!device.is_cuda()) {
    return;
  }
  std::vector<int32_t> table;
  std::vector<int32_t> starts = {0};
  for (int32_t segment = 0; segment < count(); ++segment) {
    const int32_t begin = boundaries[segment];
    const int32_t end = boundaries[segment + 1];
    for (int32_t row = begin; row < end; row += kernels::kChunkRows) {
      table.insert(table.end(), {row, segment, begin, end});
    }
    starts.push_back(static_cast<int32_t>(table.size() / 4));
  }
  device_boundaries = upload(boundaries, device);
  chunks = upload(table, device).view({starts.back(), 4});
  first_chunks = upload(starts, device);
}

Tensor PaddedGroup::gather(const Tensor& packed) const {
  return packed.index_select(0, rows.flatten()).unflatten(0, rows.sizes());
}

PaddedGroup pad_segments(const Segments& segments, std::vector<int64_t> members, at::Device device,
                         int64_t length_multiple) {
  std::vector<int64_t> begins;
  std::vector<int64_t> lengths;
  for (const int64_t segment : members) {
    begins.push_back(segments.boundaries[segment]);
    lengths.push_back(segments.length(segment));
  }
  const int64_t longest = std::max<int64_t>(std::ranges::max(lengths), 1);
  const Tensor offsets = at::arange(round_up(longest, length_multiple), at::kLong);
  const Tensor valid = offsets < at::tensor(lengths).unsqueeze(1);
  const Tensor rows = (at::tensor(begins).unsqueeze(1) + offsets) * valid;
  return {std::move(members), upload(rows, device), upload(valid, device)};
}

std::vector<std::vector<int64_t>> group_by_length(const Segments& segments) {
  std::vector<int64_t> order(segments.count());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t i) { return segments.length(i); });

  std::vector<std::vector<int64_t>> groups;
  for (const int64_t segment : order) {
    if (groups.empty() || 2 * segments.length(segment) < segments.length(groups.back().front())) {
      groups.emplace_back();
    }
    groups.back().push_back(segment);
  }
  return groups;
}

Tensor unpad(const Segments& segments, const std::vector<PaddedGroup>& groups,
             const Tensors& padded) {
  std::vector<int64_t> sources(segments.rows());
  Tensors flat;
  int64_t next = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const int64_t segment : groups[i].members) {
      const auto begin = sources.begin() + segments.boundaries[segment];
      std::iota(begin, begin + segments.length(segment), next);
      next += padded[i].size(1);
    }
    flat.push_back(padded[i].flatten(0, 1));
  }
  const Tensor all = flat.size() == 1 ? flat.front() : at::cat(flat);
  return all.index_select(0, upload(sources, all.device()));
}

}  // namespace inphase::ops
