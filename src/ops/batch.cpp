#include "ops/batch.h"

#include <algorithm>
#include <numeric>

#include "core/device.h"
#include "kernels/chunk.h"

namespace inphase::ops {
namespace {

using kernels::kPageTokens;

/// Maps a position in a span's sequence to its row in the batch or the cache.
class Locator {
 public:
  Locator(const std::vector<Span>& spans, const Segments& segments)
      : spans_(spans), segments_(segments) {
    for (const Span& span : spans) {
      starts_.push_back(span.parent < 0 ? span.cached_tokens : end(span.parent));
    }
  }

  bool has_cache() const { return spans_.front().slot >= 0; }
  bool has_past() const { return std::ranges::max(starts_) > 0; }
  int64_t count() const { return std::ssize(spans_); }
  int64_t start(int64_t span) const { return starts_[span]; }
  int64_t end(int64_t span) const { return starts_[span] + segments_.length(span); }

  int64_t batch_row(int64_t span, int64_t position) const {
    while (position < starts_[span]) {
      span = spans_[span].parent;
    }
    return segments_.boundaries[span] + position - starts_[span];
  }

  int64_t cache_row(int64_t span, int64_t position) const {
    const int64_t page = spans_[span].pages[position / kPageTokens];
    return page * kPageTokens + position % kPageTokens;
  }

  /// A slot's conv window is a ring, so that a decode step writes one row and moves none.
  int64_t window_row(int64_t span, int64_t position, int64_t width) const {
    return spans_[span].slot * width + position % width;
  }

 private:
  const std::vector<Span>& spans_;
  const Segments& segments_;
  std::vector<int64_t> starts_;
};

std::vector<Level> split_levels(const std::vector<Span>& spans, const Segments& all,
                                at::Device device) {
  std::vector<Level> levels;
  int64_t previous_begin = -1;
  for (int64_t begin = 0, end = 0; begin < all.count(); previous_begin = begin, begin = end) {
    std::vector<int32_t> edges = {0};
    std::vector<int64_t> parents;
    for (; end < all.count() && spans[end].parent < begin; ++end) {
      TORCH_CHECK(spans[end].parent >= previous_begin, "spans must be ordered by depth");
      edges.push_back(all.boundaries[end + 1] - all.boundaries[begin]);
      parents.push_back(spans[end].parent - previous_begin);
    }
    TORCH_CHECK(end > begin, "a span's parent must come before it");
    levels.push_back({
        .first_row = all.boundaries[begin],
        .segments = end - begin == all.count() ? all : Segments(std::move(edges), device),
        .parents = begin == 0 ? RowMap() : RowMap(upload(parents, device)),
    });
  }
  return levels;
}

void describe_keys(const Locator& locator, at::Device device, Batch& batch) {
  std::vector<int32_t> edges = {0};
  std::vector<int64_t> rows;
  for (int64_t span = 0; span < locator.count(); ++span) {
    for (int64_t position = 0; position < locator.end(span); ++position) {
      rows.push_back(locator.has_cache() ? locator.cache_row(span, position)
                                         : locator.batch_row(span, position));
    }
    edges.push_back(static_cast<int32_t>(rows.size()));
  }
  batch.keys = Segments(std::move(edges), device);
  batch.key_rows = RowMap(upload(rows, device));
}

Tensor history_rows(const Locator& locator, int64_t conv_width, at::Device device) {
  std::vector<int64_t> rows;
  for (int64_t span = 0; span < locator.count(); ++span) {
    const int64_t start = locator.start(span);
    for (int64_t position = start - conv_width + 1; position < start; ++position) {
      if (position < 0) {
        rows.push_back(-1);
      } else {
        rows.push_back(locator.has_cache() ? locator.window_row(span, position, conv_width)
                                           : locator.batch_row(span, position));
      }
    }
  }
  return upload(rows, device).view({locator.count(), conv_width - 1});
}

void describe_cache_writes(const std::vector<Span>& spans, const Locator& locator,
                           int64_t conv_width, at::Device device, Batch& batch) {
  std::vector<int32_t> slots;
  std::vector<int64_t> cache_rows;
  std::vector<int64_t> window_sources;
  std::vector<int64_t> window_rows;
  for (int64_t span = 0; span < locator.count(); ++span) {
    slots.push_back(spans[span].slot);
    for (int64_t position = locator.start(span); position < locator.end(span); ++position) {
      cache_rows.push_back(locator.cache_row(span, position));
      if (position >= locator.end(span) - conv_width) {
        window_sources.push_back(locator.batch_row(span, position));
        window_rows.push_back(locator.window_row(span, position, conv_width));
      }
    }
  }
  batch.slots = upload(slots, device);
  batch.cache_rows = upload(cache_rows, device);
  batch.window_sources = upload(window_sources, device);
  batch.window_rows = upload(window_rows, device);
}

/// As `kernels::CachedTokens` describes it.
Tensor find_cache_rows(const Batch& batch, int64_t block_length, int64_t count) {
  if constexpr (kCudaBuilt) {
    if (batch.page_table.is_cuda()) {
      return cuda::find_cache_rows(batch, block_length, count);
    }
  }
  Tensor places = batch.positions.unsqueeze(1).to(at::kLong);
  if (block_length > 0) {
    const Tensor ends = at::arange(1, count + 1, places.options()) * block_length - 1;
    places = at::where(ends <= places, ends, -1);
  }
  const Tensor pages = batch.page_table.gather(1, at::div(places, kPageTokens, "trunc"));
  return at::add(places % kPageTokens, pages, kPageTokens).masked_fill_(places < 0, -1);
}

/// Those of `rows` that lie in [first_row, first_row + count), numbered from there.
void add_overlap(ImageRows rows, int64_t first_row, int64_t count, std::vector<ImageRows>& all) {
  const int64_t begin = std::max(rows.first_row, first_row);
  const int64_t end = std::min(rows.first_row + rows.count, first_row + count);
  if (begin < end) {
    all.push_back({std::move(rows.image), rows.skipped + begin - rows.first_row, begin - first_row,
                   end - begin});
  }
}

void describe_images(const std::vector<Span>& spans, const Locator& locator, at::Device device,
                     Batch& batch) {
  std::vector<int32_t> axes;
  for (int64_t span = 0; span < locator.count(); ++span) {
    const std::span<const Image> images = spans[span].images;
    auto next = images.begin();  // the first image that has not ended
    int64_t shift = 0;
    for (int64_t token = locator.start(span); token < locator.end(span); ++token) {
      while (next != images.end() && next->end_token() <= token) {
        shift = rope_shift(images, (next++)->end_token());
      }
      const bool is_text = next == images.end() || token < next->first_token;
      const int64_t cell = is_text ? 0 : token - next->first_token;
      const int64_t columns = is_text ? 1 : next->columns;
      for (const int64_t offset : {int64_t{0}, cell / columns, cell % columns}) {
        axes.push_back(static_cast<int32_t>(token - cell + shift + offset));
      }
    }
    const size_t before = batch.images.size();
    for (const Image& image : images) {
      add_overlap({image, 0, image.first_token, image.tokens()}, locator.start(span),
                  batch.segments.length(span), batch.images);
    }
    for (ImageRows& rows : std::span(batch.images).subspan(before)) {
      rows.first_row += batch.segments.boundaries[span];
    }
  }
  batch.rope_positions = upload(axes, device).view({-1, 3});
}

}  // namespace

Tensor Batch::rope_angles(const Tensor& frequencies) const {
  // The product is rounded to float32, as in the implementations these models were trained with.
  if (!rope_positions.defined()) {
    return at::outer(positions.to(at::kFloat), frequencies);
  }
  const int64_t pairs = frequencies.size(0);
  return rope_positions.to(at::kFloat).repeat({1, ceil_div(pairs, 3)}).narrow(1, 0, pairs) *
         frequencies;
}

Tensor Batch::own_cache_rows() const {
  return is_decode_step() ? find_cache_rows(*this, 0, 1).squeeze(1) : cache_rows;
}

Tensor Batch::block_ends(int64_t length) const {
  return find_cache_rows(*this, length, page_table.size(1) * kPageTokens / length);
}

Batch make_batch(const std::vector<Span>& spans, int64_t conv_width, at::Device device,
                 Numerics numerics) {
  Tokens tokens;
  std::vector<int32_t> edges = {0};
  for (const Span& span : spans) {
    tokens.insert(tokens.end(), span.tokens.begin(), span.tokens.end());
    edges.push_back(static_cast<int32_t>(tokens.size()));
  }
  Batch batch = {.numerics = numerics};
  batch.tokens = upload(tokens, device);
  batch.segments = Segments(edges, device);
  batch.levels = split_levels(spans, batch.segments, device);

  const Locator locator(spans, batch.segments);
  std::vector<int32_t> positions(tokens.size());
  for (int64_t span = 0; span < locator.count(); ++span) {
    TORCH_CHECK(numerics == Numerics::kFast || !device.is_cuda() ||
                    locator.start(span) % kernels::kChunkRows == 0,
                "in exact mode a span must start at a chunk's edge");
    std::iota(positions.begin() + edges[span], positions.begin() + edges[span + 1],
              locator.start(span));
  }
  batch.positions = upload(positions, device);
  if (std::ranges::any_of(spans, [](const Span& span) { return !span.images.empty(); })) {
    describe_images(spans, locator, device, batch);
  }

  batch.keys = batch.segments;
  if (locator.has_past()) {
    describe_keys(locator, device, batch);
    if (conv_width > 1) {
      batch.history_rows = RowMap(history_rows(locator, conv_width, device));
    }
  }
  if (locator.has_cache()) {
    describe_cache_writes(spans, locator, conv_width, device, batch);
  }
  return batch;
}

Batch take_shard(const Batch& whole, int64_t first_row, int64_t rows, int64_t conv_width) {
  const at::Device device = whole.tokens.device();
  const std::vector<int32_t>& boundaries = whole.segments.boundaries;
  const auto inner_begin = std::ranges::upper_bound(boundaries, first_row);
  const auto inner_end = std::ranges::lower_bound(boundaries, first_row + rows);
  std::vector<int32_t> edges = {0};
  for (const int32_t boundary : std::span(inner_begin, inner_end)) {
    edges.push_back(static_cast<int32_t>(boundary - first_row));
  }
  const Segments last_segment({0, static_cast<int32_t>(rows - edges.back())}, device);
  edges.push_back(static_cast<int32_t>(rows));

  Batch batch = {.numerics = whole.numerics, .tokens = whole.tokens.narrow(0, first_row, rows)};
  batch.segments = Segments(std::move(edges), device);
  for (const ImageRows& image : whole.images) {
    add_overlap(image, first_row, rows, batch.images);
  }
  const int64_t past = first_row - *std::prev(inner_begin);
  batch.shard =
      std::make_shared<Shard>(Shard{whole, past > 0, *inner_end > first_row + rows, last_segment});
  if (const int64_t reach = conv_width - 1; reach > 0) {
    std::vector<int64_t> history(batch.segments.count() * reach, -1);
    for (int64_t row = std::max<int64_t>(reach - past, 0); row < reach; ++row) {
      history[row] = row;
    }
    batch.history_rows = RowMap(upload(history, device).view({-1, reach}));
  }
  return batch;
}

}  // namespace inphase::ops
