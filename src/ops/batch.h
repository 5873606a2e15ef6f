#pragma once

#include <map>
#include <memory>
#include <span>

#include "core/image.h"
#include "ops/numerics.h"
#include "ops/rows.h"
#include "ops/segments.h"

namespace inphase {
class RowAdapters;
}

namespace inphase::ops {

/// Consecutive tokens of one sequence. It continues its parent, or what the cache holds, or
/// nothing.
struct Span {
  std::span<const int32_t> tokens;
  int64_t parent = -1;  // an earlier span of the same batch

  // With a cache:
  int32_t cached_tokens = 0;
  int32_t slot = -1;
  std::span<const int32_t> pages;  // enough for the cached tokens and these

  std::span<const Image> images;  // of the whole sequence
};

/// Consecutive rows of a batch that are tokens of one image.
struct ImageRows {
  Image image;
  int64_t skipped;  // of the image's tokens, before these
  int64_t first_row;
  int64_t count;

  Tensor of_batch(const Tensor& rows) const { return rows.narrow(0, first_row, count); }
  Tensor of_image(const Tensor& tokens) const { return tokens.narrow(0, skipped, count); }
};

/// The spans at one depth of the parent relation. They are consecutive in the batch.
struct Level {
  int64_t first_row = 0;
  Segments segments;  // rows count from first_row
  RowMap parents;     // int64 [segments]: indices into the previous level; undefined for the first
};

/// How a pass steers and watches the routers of a mixture of experts. Any may be undefined.
struct Routing {
  Tensor given;   // int32 [rows, layers, experts per token]: replayed; -1 leaves the choice free
  Tensor chosen;  // the same shape: each router writes its own

  /// Float64 [layers, 3, experts]: each router adds how often it chose each expert, their
  /// probabilities, and how often each was among the most probable, over the tokens that
  /// `Batch::row_counts` stands for.
  Tensor load;

  /// Float32 [layers, experts]: the balance loss's gradient for each token's probabilities.
  Tensor balance_grads;
};

struct DraftUpdates;

/// Makes a decode step take `width` adjacent rows of each sequence: its latest token, guesses at
/// the next ones, and then any padding. Layers leave their recurrent state as it was, and add what
/// each row would do to it.
struct Drafts {
  int64_t width;
  std::vector<std::shared_ptr<const DraftUpdates>> updates;
};

struct Shard;

/// Where the tokens of a packed batch stand in their sequences, and what each may look back on.
/// Training, scoring, prefill and decode differ only in this.
struct Batch {
  Numerics numerics = Numerics::kFast;
  Tensor tokens;     // int32 [rows]
  Tensor positions;  // int32 [rows]: each token's index in its sequence
  Segments segments;
  std::vector<Level> levels;

  /// Int32 [rows, 3]: the time, row and column by which M-RoPE turns a token, in place of its
  /// position. Undefined if no sequence has an image.
  Tensor rope_positions;
  std::vector<ImageRows> images;

  /// Each segment's keys: those of its past, then its own. `key_rows` (int64) finds them among the
  /// batch's rows or, with a cache, the cache's. It is undefined when no segment has a past.
  Segments keys;
  RowMap key_rows;

  /// int64 [segments, conv width - 1]: the rows just before each segment, or -1 before a sequence's
  /// start. With a cache they are rows of the conv windows. Undefined when no segment has a past.
  RowMap history_rows;

  // With a cache:
  Tensor slots;           // int32 [segments]
  Tensor cache_rows;      // int64 [rows]: where each token's key and value go
  Tensor window_sources;  // int64: the rows that end each segment, ...
  Tensor window_rows;     // int64: ... and where they go among the conv windows

  /// int32 [rows, pages]. Defined only for a decode step that runs wholly on kernels, which has one
  /// token a sequence and sets nothing else but tokens, positions and slots. None of those is read
  /// on the host, so the step can be replayed as a graph. A position of -1 marks a padding row.
  Tensor page_table;
  Tensor rope_shifts;  // int32 [rows], or undefined: RoPE adds them to a decode step's positions
  Drafts* drafts = nullptr;

  /// Set if these are one rank's rows of a batch that CP splits. Besides it, only the tokens,
  /// images and segments are set then, and `history_rows`, which count in the rows just before the
  /// first.
  std::shared_ptr<const Shard> shard;

  Routing routing;
  std::shared_ptr<const RowAdapters> adapters;  // of a model that takes them by row

  // For losses that are means over a step's inputs, rather than over its targets:
  Tensor row_counts;      // float32 [rows]: how many sequences share each row; 0 for padding
  int64_t step_rows = 0;  // the sum of those on all ranks
  Tensor index_loss;      // float32 [1]: each indexer's backward pass adds its loss

  /// By layer: the keys that its indexer picked, for later layers that have no indexer. Whoever
  /// runs the blocks clears them afterwards.
  mutable std::map<int64_t, Tensor> shared_picks;

  bool is_decode_step() const { return page_table.defined(); }

  /// Float32 [rows, pairs]: RoPE's angles. Under M-RoPE, pair k goes by the axis k mod 3.
  Tensor rope_angles(const Tensor& frequencies) const;

  /// Int64: `cache_rows`, also for a decode step, whose padding gets -1.
  Tensor own_cache_rows() const;

  /// Int64 [rows, blocks], for a decode step: the cache's row of the last token in each block of
  /// `length` tokens that a row can see whole, and then -1.
  Tensor block_ends(int64_t length) const;
};

namespace cuda {
Tensor find_cache_rows(const Batch& batch, int64_t block_length, int64_t count);
}  // namespace cuda

inline constexpr int64_t kLeastShardRows = 8;

struct Shard {
  Batch whole;
  bool has_past;  // the first segment began in an earlier shard
  bool goes_on;   // the last one ends in a later shard
  Segments last_segment;
};

/// The rows [first_row, first_row + rows) of a batch that has neither parents nor a cache. They
/// must be no fewer than kLeastShardRows, which is the furthest that a conv may then look back.
Batch take_shard(const Batch& whole, int64_t first_row, int64_t rows, int64_t conv_width);

/// Spans must come in order of depth: those without a parent first. `conv_width` is 0 for a model
/// without convolutions.
Batch make_batch(const std::vector<Span>& spans, int64_t conv_width, at::Device device,
                 Numerics numerics);

}  // namespace inphase::ops
