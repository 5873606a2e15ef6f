// A block takes up to 8 query heads of one key head, and each of its warps 16 tokens of every page
// that the block is dealt. Keys and values go from global memory straight into tensor-core
// operands, in 16-byte loads: a dot product does not care in which order it meets the columns.
//
// Scores are [token, head] and outputs [column, head]. Lane l holds heads 2 (l % 4) and the next.

#include "kernels/mma.cuh"
#include "kernels/paged_attention.h"
#include "kernels/rope.cuh"

namespace inphase::kernels {
namespace {

constexpr int kWarpTokens = 16;
constexpr int kWarps = kPageTokens / kWarpTokens;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlockHeads = 8;
constexpr int kMaxSplits = kWarp;

__host__ __device__ int blocks_per_key_head(const AttentionHeads& heads) {
  return blocks_for(heads.query_heads / heads.key_heads, kBlockHeads);
}

/// The tokens that a row sees. Pages are dealt out to the splits from the first one that has any.
struct Visible {
  __device__ Visible(const PagedAttention& op, int row)
      : end(op.rope.positions[row] + 1),
        begin(op.window.tokens > 0 ? max(end - op.window.tokens, 0) : 0) {}

  __device__ int first_page() const { return begin / kPageTokens; }
  __device__ int pages() const { return (end + kPageTokens - 1) / kPageTokens - first_page(); }

  int end;
  int begin;
};

/// The cache's first row of one of a sequence's pages.
__device__ int64_t start_of_page(const PagedAttention& op, int row, int page) {
  const SlidingWindow& window = op.window;
  return int64_t{window.tokens > 0
                     ? window.slots[row] * window.ring_pages + page % window.ring_pages
                     : op.cache.page_table.row(row)[page]} *
         kPageTokens;
}

/// Over the 8 lanes that hold the same heads.
template <typename Op>
__device__ float reduce_over_tokens(float x) {
#pragma unroll
  for (int distance = 4; distance < kWarp; distance *= 2) {
    x = Op()(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

/// A warp's running softmax and output, in units of log2.
template <int kWidth>
struct WarpAttention {
  Floats<2> peak = {-INFINITY, -INFINITY};
  Floats<2> total = {};
  float output[kWidth / 16][4] = {};

  /// `keys` and `values` point at this head in the first of 16 tokens, of which those from
  /// `skipped` up to `count` are real. The others are read as the nearest real one, since unwritten
  /// cache may hold anything.
  __device__ void add(const Bf16* queries, const Bf16* keys, const Bf16* values, int64_t stride,
                      int skipped, int count) {
    const int group = lane_id() / 4;
    const int member = lane_id() % 4;
    const auto token = [&](int index) { return min(max(index, skipped), count - 1) * stride; };

    Packed<8> key_rows[kWidth / 32][2];
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      key_rows[i][0] = load_packed(keys + token(group) + 32 * i + 8 * member);
      key_rows[i][1] = load_packed(keys + token(group + 8) + 32 * i + 8 * member);
    }
    Packed<8> value_rows[kWidth / 64][4];
#pragma unroll
    for (int i = 0; i < kWidth / 64; ++i) {
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        value_rows[i][t] =
            load_packed(values + token(2 * member + t % 2 + t / 2 * 8) + 64 * i + 8 * group);
      }
    }

    float scores[4] = {};
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      const Packed<8> query = load_packed(queries + 32 * i + 8 * member);
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        const uint32_t left[4] = {key_rows[i][0].pairs[w], key_rows[i][1].pairs[w],
                                  key_rows[i][0].pairs[w + 1], key_rows[i][1].pairs[w + 1]};
        mma_16x8x16(scores, left, query.pairs[w], query.pairs[w + 1]);
      }
    }
    const auto is_real = [&](int index) { return index >= skipped && index < count; };
    update_softmax(scores, is_real(group), is_real(group + 8));

    const uint32_t early = transpose_8x8(pack_pair(scores[0], scores[1]));
    const uint32_t late = transpose_8x8(pack_pair(scores[2], scores[3]));
#pragma unroll
    for (int i = 0; i < kWidth / 64; ++i) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto pair = [&](int t, unsigned halves) {
          return __byte_perm(value_rows[i][t].pairs[w], value_rows[i][t + 1].pairs[w], halves);
        };
        constexpr unsigned kLows = 0x5410;
        constexpr unsigned kHighs = 0x7632;
        const uint32_t left[4] = {pair(0, kLows), pair(0, kHighs), pair(2, kLows), pair(2, kHighs)};
        mma_16x8x16(output[4 * i + w], left, early, late);
      }
    }
  }

  /// The column of output[tile][index].
  __device__ static int column(int tile, int index) {
    return tile / 4 * 64 + lane_id() / 4 * 8 + tile % 4 * 2 + index / 2;
  }

 private:
  /// Turns the scores into weights, and rescales what came before.
  __device__ void update_softmax(float (&scores)[4], bool early_is_real, bool late_is_real) {
    const float scale = kLog2E * rsqrtf(kWidth);
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float early = early_is_real ? scores[head] * scale : -INFINITY;
      const float late = late_is_real ? scores[head + 2] * scale : -INFINITY;
      const float new_peak = fmaxf(peak[head], reduce_over_tokens<Max>(fmaxf(early, late)));
      const float shrink = exp2_fast(peak[head] - new_peak);
      scores[head] = exp2_fast(early - new_peak);
      scores[head + 2] = exp2_fast(late - new_peak);
      peak[head] = new_peak;
      total[head] = total[head] * shrink + scores[head] + scores[head + 2];
#pragma unroll
      for (auto& tile : output) {
        tile[head] *= shrink;
        tile[head + 2] *= shrink;
      }
    }
  }
};

template <int kWidth>
struct alignas(16) Shared {
  Bf16 queries[kBlockHeads][kWidth + 32];  // padded against bank conflicts
  float outputs[kWarps][kBlockHeads][kWidth + 1];
  float peaks[kWarps][kBlockHeads];
  float totals[kWarps][kBlockHeads];
};

/// Takes a block's heads from the projection, through their norms and RoPE. Making one reads
/// nothing that earlier kernels write.
template <int kWidth>
class NewHeads {
 public:
  __device__ NewHeads(const PagedAttention& op, int row, const Visible& visible)
      : op_(op),
        row_(row),
        position_(visible.end - 1),
        first_page_(visible.first_page()),
        shift_(load_shift(op.rope, row)),
        frequencies_(load_frequencies(op.rope, column())),
        query_gain_(load_gain(op.rope, op.rope.query_norm, column())),
        key_gain_(load_gain(op.rope, op.rope.key_norm, column())) {}

  /// Heads past `count` become zeros.
  __device__ void stage_queries(int first_head, int count, Shared<kWidth>& shared) const {
    constexpr int kRounds = blocks_for(kBlockHeads, kAtOnce);
    Packed<8> loaded[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int head = round * kAtOnce + item();
      loaded[round] = head < count ? fetch(row_, first_head + head) : Packed<8>{};
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Floats<8> query = {};
      if (round * kAtOnce < count) {
        query = turn(loaded[round], query_gain_, position_);
      }
      if (const int head = round * kAtOnce + item(); head < kBlockHeads) {
        store(&shared.queries[head][column()], query);
      }
    }
  }

  /// A key or a value on its way into the KV cache.
  struct Entry {
    Packed<8> values;
    Bf16* destination;  // null if this block does not read its page
  };

  /// Entries count through the key and the value of the row's token, and then of those before it
  /// in its draft.
  __device__ Entry fetch_entry(int key_head, int first = 0) const {
    const int entry = first + item();
    const int position = position_ - entry / 2;
    if (entry >= entries() || !reads_page_of(position)) {
      return {};
    }
    const AttentionHeads& heads = op_.rope.heads;
    const Output cached = entry % 2 == 0 ? op_.cache.keys : op_.cache.values;
    const int64_t page = start_of_page(op_, row_, position / kPageTokens);
    return {fetch(row_ - entry / 2, heads.query_heads + entry % 2 * heads.key_heads + key_head),
            cached.row(page + position % kPageTokens) + key_head * kWidth + column()};
  }

  /// `entry` is the thread's first. Blocks that read the same entry all write it, with the same
  /// bits, so none has to wait for another.
  __device__ void enter_in_cache(int key_head, Entry entry) const {
    if (!reads_page_of(position_) && !reads_page_of(position_ - row_ % op_.draft_width)) {
      return;
    }
    for (int first = 0; first < entries(); first += kAtOnce) {
      const Entry next = fetch_entry(key_head, first + kAtOnce);
      const Floats<8> key = turn(entry.values, key_gain_, position_ - (first + item()) / 2);
      if (entry.destination != nullptr) {
        store(entry.destination, item() % 2 == 0 ? key : entry.values.unpack());
      }
      entry = next;
    }
  }

 private:
  static constexpr int kLanes = kWidth / 8;
  static constexpr int kAtOnce = kThreads / kLanes;

  __device__ static int item() {
    return threadIdx.x / kLanes;
  }
  __device__ static int column() {
    return threadIdx.x % kLanes * 8;
  }
  __device__ int entries() const {
    return 2 * (1 + row_ % op_.draft_width);
  }

  __device__ bool reads_page_of(int position) const {
    return (position / kPageTokens - first_page_) % op_.splits == static_cast<int>(blockIdx.y);
  }

  __device__ Packed<8> fetch(int row, int head) const {
    const AttentionHeads& heads = op_.rope.heads;
    return load_packed(heads.projected.row(row) + heads.first_column(head) + column());
  }

  __device__ Floats<8> turn(const Packed<8>& x, const Floats<8>& gain, int position) const {
    return rotate(op_.rope, normalize_head(op_.rope, x.unpack(), gain), column(),
                  angles_at(position + shift_, frequencies_));
  }

  const PagedAttention& op_;
  int row_;
  int position_;
  int first_page_;
  int shift_;
  Floats<8> frequencies_;
  Floats<8> query_gain_;
  Floats<8> key_gain_;
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    attend_kernel(const __grid_constant__ PagedAttention op) {
  __shared__ Shared<kWidth> shared;
  const int group_size = op.rope.heads.query_heads / op.rope.heads.key_heads;
  const int per_key_head = blocks_per_key_head(op.rope.heads);
  const int row = blockIdx.x / per_key_head / op.rope.heads.key_heads;
  const int key_head = blockIdx.x / per_key_head % op.rope.heads.key_heads;
  const int head_in_group = blockIdx.x % per_key_head * kBlockHeads;
  const int first_head = key_head * group_size + head_in_group;
  const int heads = min(kBlockHeads, group_size - head_in_group);
  const int split = blockIdx.y;
  start_next_kernel();
  const Visible visible(op, row);
  if (split >= visible.pages()) {
    // The next kernel takes this one's end for the end of all before it.
    wait_without_starting_next();
    return;
  }
  const int offset = warp_id() * kWarpTokens;
  const auto first_token = [&](int page) {
    return page * kPageTokens + offset < visible.end ? start_of_page(op, row, page) + offset : -1;
  };
  const int first_page = visible.first_page() + split;
  // Earlier steps wrote all but the latest token, so the first page can come as far as L2 already.
  int64_t first = first_token(first_page);
  const Output cached = lane_id() < kWarpTokens ? op.cache.keys : op.cache.values;
#pragma unroll
  for (int column = 0; first >= 0 && column < kWidth; column += 32) {
    prefetch(cached.row(first + lane_id() % kWarpTokens) + key_head * kWidth + column);
  }
  int64_t next = first_token(first_page + op.splits);
  const NewHeads<kWidth> fresh(op, row, visible);
  wait_for_earlier_kernels();

  const auto entry = fresh.fetch_entry(key_head);
  fresh.stage_queries(first_head, heads, shared);
  fresh.enter_in_cache(key_head, entry);
  __syncthreads();

  WarpAttention<kWidth> attention;
  for (int page = first_page; first >= 0; page += op.splits) {
    const int64_t after = first_token(page + 2 * op.splits);
    const int position = page * kPageTokens + offset;
    if (position + kWarpTokens > visible.begin) {
      attention.add(shared.queries[lane_id() / 4], op.cache.keys.row(first) + key_head * kWidth,
                    op.cache.values.row(first) + key_head * kWidth, op.cache.keys.stride,
                    visible.begin - position, visible.end - position);
    }
    first = next;
    next = after;
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int head = lane_id() % 4 * 2 + i;
    const float total = reduce_over_tokens<Add>(attention.total[i]);
    if (lane_id() < 4) {
      shared.peaks[warp_id()][head] = attention.peak[i];
      shared.totals[warp_id()][head] = total;
    }
#pragma unroll
    for (int tile = 0; tile < kWidth / 16; ++tile) {
      shared.outputs[warp_id()][head][attention.column(tile, i)] = attention.output[tile][i];
      shared.outputs[warp_id()][head][attention.column(tile, i + 2)] =
          attention.output[tile][i + 2];
    }
  }
  __syncthreads();

  for (int head = warp_id(); head < heads; head += kWarps) {
    float peak = -INFINITY;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      peak = fmaxf(peak, shared.peaks[warp][head]);
    }
    float total = 0;
    Floats<kWidth / kWarp> merged = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float weight = exp2_fast(shared.peaks[warp][head] - peak);
      total += weight * shared.totals[warp][head];
#pragma unroll
      for (int i = 0; i < kWidth / kWarp; ++i) {
        merged[i] += weight * shared.outputs[warp][head][i * kWarp + lane_id()];
      }
    }
    const int64_t part =
        (int64_t{row} * op.rope.heads.query_heads + first_head + head) * op.splits + split;
#pragma unroll
    for (int i = 0; i < kWidth / kWarp; ++i) {
      op.partial_outputs[part * kWidth + i * kWarp + lane_id()] = merged[i];
    }
    if (lane_id() == 0) {
      op.partial_scales[2 * part] = peak;
      op.partial_scales[2 * part + 1] = total;
    }
  }
}

/// A block takes one query head, a thread one column, and each lane weighs one split.
template <int kWidth, int kMostSplits>
__global__ void __launch_bounds__(kWidth)
    merge_kernel(const __grid_constant__ PagedAttention op, Output output) {
  const AttentionHeads& heads = op.rope.heads;
  const int row = blockIdx.x / heads.query_heads;
  const int head = blockIdx.x % heads.query_heads;
  const int column = threadIdx.x;
  start_next_kernel();
  const int used = min(op.splits, Visible(op, row).pages());
  const int64_t first_part = int64_t{blockIdx.x} * op.splits;
  const float* outputs = op.partial_outputs + first_part * kWidth + column;
  const auto* scales = reinterpret_cast<const float2*>(op.partial_scales) + first_part + lane_id();
  const Bf16* gates = heads.projected.row(row) + heads.first_column(head) + kWidth;
  wait_for_earlier_kernels();

  // All loads come first, so that they are in flight together.
  const auto [peak, own_total] = lane_id() < used ? *scales : float2{-INFINITY, 0.0F};
  const Bf16 gate = heads.gated ? gates[column] : Bf16{INFINITY};
  const float sink = op.sinks != nullptr ? op.sinks[head] * kLog2E : -INFINITY;
  Floats<kMostSplits> parts;
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    parts[split] = split < used ? outputs[split * kWidth] : 0.0F;
  }
  const float highest = fmaxf(warp_reduce<Max>(peak), sink);
  const float weight = lane_id() < used ? exp2_fast(peak - highest) : 0.0F;
  const float total = warp_reduce(weight * own_total) + exp2_fast(sink - highest);
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    sum += __shfl_sync(kAllLanes, weight, split) * parts[split];
  }
  output.row(row)[head * kWidth + column] =
      used > 0 ? __fdividef(sum, total) * sigmoid(gate) : 0.0F;
}

template <int kWidth>
void run(const PagedAttention& op, Output output, cudaStream_t stream) {
  const AttentionHeads& heads = op.rope.heads;
  const dim3 blocks(heads.rows * heads.key_heads * blocks_per_key_head(heads), op.splits);
  launch(attend_kernel<kWidth>, {blocks, kThreads}, stream, op);
  constexpr int kFewSplits = 8;
  launch(
      op.splits <= kFewSplits ? merge_kernel<kWidth, kFewSplits> : merge_kernel<kWidth, kMaxSplits>,
      {dim3(heads.rows * heads.query_heads), kWidth}, stream, op, output);
}

}  // namespace

int paged_attention_splits(const AttentionHeads& heads, int pages) {
  const int64_t unsplit = heads.rows * heads.key_heads * blocks_per_key_head(heads);
  // Two blocks fit on an SM, so this is at most two waves. A third, partial one would idle most
  // SMs.
  const int64_t wanted = std::max<int64_t>(4 * multiprocessor_count() / unsplit, 1);
  return static_cast<int>(std::min<int64_t>({wanted, pages, kMaxSplits}));
}

void paged_attention(const PagedAttention& op, Output output, cudaStream_t stream) {
  const int width = op.rope.heads.width;
  (width == 64 ? run<64> : width == 128 ? run<128> : run<256>)(op, output, stream);
}

}  // namespace inphase::kernels
