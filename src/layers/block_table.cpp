#include "layers/block_table.h"

#include <numeric>

#include "core/device.h"
#include "kernels/chunk.h"

namespace inphase {

BlockTable::BlockTable(const LayerContext& context, Shape shape)
    : shape_(shape),
      tokens_per_cache_row_(std::gcd<int64_t, int64_t>(shape.ratio, kernels::kPageTokens)),
      cached_recent_(
          context.cache.add_per_slot({{shape.pooled_tokens, shape.token_width}, context.dtype()})),
      cached_entries_(context.cache.add_per_token(
          {{shape.entry_width}, context.dtype(), tokens_per_cache_row_})) {}

BlockTable::Blocks BlockTable::new_blocks(const Lookback& lookback) const {
  Blocks blocks;
  for (int32_t segment = 0; segment < lookback.segments(); ++segment) {
    const Range span = lookback.span(segment);
    for (int64_t last = round_up(span.begin + 1, shape_.ratio) - 1; last < span.end();
         last += shape_.ratio) {
      blocks.segments.push_back(segment);
      blocks.last_positions.push_back(static_cast<int32_t>(last));
      blocks.last_rows.push_back(lookback.whole().segments.boundaries[segment] + last - span.begin);
    }
  }
  return blocks;
}

/// An entry is cached with its block's last token.
Tensor BlockTable::cache_rows_of(const Tensor& token_rows) const {
  return at::div(token_rows, tokens_per_cache_row_, "floor");
}

Tensor BlockTable::update(const Tensor& own, const Lookback& lookback, const Cache* cache,
                          const MakeEntries& make_entries) const {
  Tensor tokens = lookback.share(own);
  Tensor table = at::empty({0, shape_.entry_width}, own.options());
  if (cache != nullptr) {
    tokens = lookback.with_recent(tokens, cache->per_slot(cached_recent_));
    table = cache->per_token(cached_entries_);
  }
  if (lookback.is_decode_step()) {
    // Every row makes an entry, and only those that end a block keep it.
    const Tensor positions = lookback.positions();
    const Tensor targets = cache_rows_of(lookback.whole().own_cache_rows())
                               .masked_fill_(positions % shape_.ratio != shape_.ratio - 1, -1);
    ops::write_rows(table, targets,
                    make_entries(tokens, lookback.own_windows(shape_.pooled_tokens), positions));
    return table;
  }
  const Blocks blocks = new_blocks(lookback);
  if (blocks.segments.empty()) {
    return table;
  }
  Tensor entries = make_entries(
      tokens, lookback.find_windows(blocks.segments, blocks.last_positions, shape_.pooled_tokens),
      upload(blocks.last_positions, own.device()));
  if (cache == nullptr) {
    return entries;
  }
  const Tensor token_rows =
      lookback.whole().cache_rows.take(upload(blocks.last_rows, own.device()));
  return table.index_copy_(0, cache_rows_of(token_rows), entries);
}

ops::Candidates BlockTable::visible(const Lookback& lookback) const {
  if (lookback.is_decode_step()) {
    return {.rows = cache_rows_of(lookback.whole().block_ends(shape_.ratio)).to(at::kInt)};
  }
  const ops::Batch& whole = lookback.whole();
  const at::Device device = whole.positions.device();
  std::vector<int32_t> first_of_segment;
  std::vector<int64_t> last_keys;
  for (int64_t segment = 0; segment < lookback.segments(); ++segment) {
    first_of_segment.push_back(static_cast<int32_t>(last_keys.size()));
    for (int64_t last = shape_.ratio - 1; last < whole.keys.length(segment); last += shape_.ratio) {
      last_keys.push_back(whole.keys.boundaries[segment] + last);
    }
  }
  ops::Candidates candidates;
  for (size_t row = 0; row < lookback.host_segments().size(); ++row) {
    candidates.firsts.push_back(first_of_segment[lookback.host_segments()[row]]);
    candidates.counts.push_back(
        static_cast<int32_t>((lookback.host_positions()[row] + 1) / shape_.ratio));
  }
  const Tensor token_rows = lookback.key_rows().take(upload(last_keys, device));
  const Tensor rows =
      whole.slots.defined()
          ? cache_rows_of(token_rows)
          : at::searchsorted(upload(new_blocks(lookback).last_rows, device), token_rows);
  candidates.rows = rows.to(at::kInt);
  return candidates;
}

Tensor BlockTable::tokens_of(const Tensor& picks, const Lookback& lookback) const {
  const int64_t ratio = shape_.ratio;
  const Tensor offsets = at::arange(ratio, picks.options());
  Tensor latest;  // each row's own token, and those before it
  Tensor picked;
  if (lookback.whole().slots.defined()) {
    latest = lookback.whole().own_cache_rows().unsqueeze(1) - offsets;
    picked = at::add(offsets, picks.unsqueeze(2), ratio);
  } else {
    const Blocks blocks = new_blocks(lookback);
    latest = lookback.own_windows(ratio).flip(1);
    picked = at::embedding(lookback.find_windows(blocks.segments, blocks.last_positions, ratio),
                           picks.clamp_min(0));
  }
  latest.masked_fill_(offsets >= (lookback.positions().unsqueeze(1) + 1) % ratio, -1);
  return at::cat({latest, picked.masked_fill_((picks < 0).unsqueeze(2), -1).flatten(1)}, 1);
}

}  // namespace inphase
