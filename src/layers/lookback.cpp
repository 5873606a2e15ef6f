#include "layers/lookback.h"

#include "core/device.h"
#include "parallel/collectives.h"

namespace inphase {

Lookback::Lookback(const ops::Batch& batch, const RankGroup& cp)
    : whole_(batch.shard ? batch.shard->whole : batch),
      cp_(batch.shard ? cp.named("cp_keys") : RankGroup()),
      own_{cp_.rank() * batch.tokens.size(0), batch.tokens.size(0)} {
  for (int32_t segment = 0; !is_decode_step() && segment < segments(); ++segment) {
    const int64_t first_row = whole_.segments.boundaries[segment];
    const Range rows = own_.meet({first_row, whole_.segments.length(segment)});
    for (int64_t row = rows.begin; row < rows.end(); ++row) {
      segments_.push_back(segment);
      positions_.push_back(static_cast<int32_t>(span(segment).begin + row - first_row));
    }
  }
}

Range Lookback::span(int64_t segment) const {
  const int64_t rows = whole_.segments.length(segment);
  return {whole_.keys.length(segment) - rows, rows};
}

Tensor Lookback::share(const Tensor& own) const {
  return cp_.size() == 1 ? own : gather_rows(cp_, own);
}

Tensor Lookback::key_rows() const {
  if (whole_.key_rows.defined()) {
    return whole_.key_rows.indices();
  }
  return whole_.cache_rows.defined()
             ? whole_.cache_rows
             : at::arange(whole_.keys.rows(), whole_.positions.options().dtype(at::kLong));
}

Tensor Lookback::table_with(const Tensor& rows, const Cache* cache, size_t entry) const {
  if (cache == nullptr) {
    return share(rows);
  }
  ops::write_rows(cache->per_token(entry), whole_.own_cache_rows(), rows);
  return cache->per_token(entry);
}

Tensor Lookback::with_recent(const Tensor& rows, const Tensor& ring) const {
  const int64_t length = ring.size(1);
  if (is_decode_step()) {
    ops::write_rows(ring.flatten(0, 1), own_windows(length).select(1, -1).contiguous(), rows);
    return ring.flatten(0, 1);
  }
  Tensor all = at::cat({rows, ring.index_select(0, whole_.slots).flatten(0, 1)});
  std::vector<int64_t> sources;  // triples of batch row, segment and position in the ring
  for (int64_t segment = 0; segment < segments(); ++segment) {
    const Range own = span(segment);
    for (int64_t position = std::max(own.begin, own.end() - length); position < own.end();
         ++position) {
      sources.insert(sources.end(), {whole_.segments.boundaries[segment] + position - own.begin,
                                     segment, position % length});
    }
  }
  const Tensors kept = upload(sources, rows.device()).view({-1, 3}).unbind(1);
  const Tensor places = whole_.slots.index_select(0, kept[1]) * length + kept[2];
  ring.flatten(0, 1).index_copy_(0, places, rows.index_select(0, kept[0]));
  return all;
}

Tensor Lookback::find_windows(const std::vector<int32_t>& segments,
                              const std::vector<int32_t>& positions, int64_t length) const {
  const at::Device device = whole_.positions.device();
  const Tensor segment = upload(segments, device).to(at::kLong).unsqueeze(1);
  const Tensor position =
      upload(positions, device).unsqueeze(1) + at::arange(1 - length, 1, segment.options());
  const auto of_segment = [&](const std::vector<int32_t>& values, int64_t offset = 0) {
    return upload(values, device).take(segment + offset);
  };
  Tensor rows;
  if (whole_.slots.defined()) {
    // A segment's last row is also its last key.
    const Tensor keys = of_segment(whole_.keys.boundaries, 1) - of_segment(whole_.keys.boundaries);
    const Tensor own = of_segment(whole_.segments.boundaries, 1) - keys + position;
    const Tensor recent = whole_.segments.rows() + segment * length + position % length;
    rows = at::where(own >= of_segment(whole_.segments.boundaries), own, recent);
  } else {
    rows = key_rows().take(of_segment(whole_.keys.boundaries) + position.clamp_min(0));
  }
  return rows.masked_fill_(position < 0, -1);
}

Tensor Lookback::own_windows(int64_t length) const {
  if (!is_decode_step()) {
    return find_windows(segments_, positions_, length);
  }
  const Tensor offsets = at::arange(1 - length, 1, whole_.positions.options().dtype(at::kLong));
  const Tensor position = whole_.positions.unsqueeze(1) + offsets;
  return at::add(position % length, whole_.slots.unsqueeze(1), length)
      .masked_fill_(position < 0, -1);
}

}  // namespace inphase
