#include "ops/cuda/softmax_attention.h"

#include <algorithm>

#include "core/device.h"
#include "kernels/exact_attention.h"
#include "kernels/narrow_attention.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

using kernels::AttentionChunk;

// The wide backward kernels store dS, which is quadratic in the sequence length. Beyond this size,
// about 16,000 tokens at 8 heads, ATen's slower backward takes over.
constexpr int64_t kMaxPairScratchBytes = int64_t{9} << 28;

/// The chunks of `cut`, which is either the queries or the keys, in order.
std::vector<AttentionChunk> list_chunks(const Segments& cut, const Segments& queries,
                                        const Segments& keys) {
  std::vector<AttentionChunk> chunks;
  AttentionChunk chunk = {};
  for (int64_t segment = 0; segment < cut.count(); ++segment) {
    chunk.query_begin = queries.boundaries[segment];
    chunk.query_count = narrow_int(queries.length(segment));
    chunk.key_begin = keys.boundaries[segment];
    chunk.key_count = narrow_int(keys.length(segment));
    for (chunk.index = 0; chunk.index < ceil_div(cut.length(segment), kernels::kChunkRows);
         ++chunk.index) {
      chunks.push_back(chunk);
      chunk.first_pair += chunk.visible_key_chunks();
    }
    chunk.first_query_chunk += chunk.query_chunks();
  }
  return chunks;
}

/// The first of every two chunks of a segment.
std::vector<AttentionChunk> even_chunks(std::vector<AttentionChunk> chunks) {
  std::erase_if(chunks, [](const AttentionChunk& chunk) { return chunk.index % 2 != 0; });
  return chunks;
}

int seeing_chunks(const AttentionChunk& keys) {
  return keys.query_chunks() - keys.first_seeing_chunk();
}

/// Orders the thread blocks head by head, so that concurrent ones share their queries in L2. Long
/// blocks are moved earlier, so that none is left running alone at the end.
std::vector<kernels::KeyWork> schedule(const std::vector<AttentionChunk>& key_chunks, int heads,
                                       bool is_causal) {
  const auto work_of = [&](const AttentionChunk& keys) -> int64_t {
    return is_causal ? seeing_chunks(keys) : keys.query_chunks();
  };
  int64_t all_work = 0;
  for (const AttentionChunk& chunk : key_chunks) {
    all_work += heads * work_of(chunk);
  }
  const int64_t blocks_at_once = kernels::multiprocessor_count();
  std::vector<std::pair<int64_t, kernels::KeyWork>> by_start;
  int64_t work_before = 0;
  for (int32_t head = 0; head < heads; ++head) {
    for (int32_t chunk = 0; chunk < std::ssize(key_chunks); ++chunk) {
      const int64_t work = work_of(key_chunks[chunk]);
      by_start.push_back(
          {std::min(work_before, all_work - 2 * work * blocks_at_once), {chunk, head}});
      work_before += work;
    }
  }
  std::ranges::stable_sort(by_start, {}, [](const auto& entry) { return entry.first; });
  std::vector<kernels::KeyWork> order(by_start.size());
  std::ranges::transform(by_start, order.begin(), [](const auto& entry) { return entry.second; });
  return order;
}

template <typename T>
Tensor upload_list(std::vector<T> list, at::Device device) {
  return upload(at::from_blob(list.data(), {std::ssize(list), sizeof(T)}, at::kByte), device);
}

template <typename Work>
Tensor upload_by_work(std::vector<AttentionChunk> chunks, Work work, at::Device device) {
  std::ranges::stable_sort(chunks, std::greater{}, work);
  return upload_list(std::move(chunks), device);
}

const AttentionChunk* chunks_in(const Tensor& list) {
  return reinterpret_cast<const AttentionChunk*>(pointer<uint8_t>(list));
}

/// ATen's flash backward adds atomically unless this process-wide switch is on.
class DeterministicAten {
 public:
  DeterministicAten() { at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false); }
  DeterministicAten(const DeterministicAten&) = delete;
  DeterministicAten& operator=(const DeterministicAten&) = delete;
  ~DeterministicAten() { at::globalContext().setDeterministicAlgorithms(was_on_, only_warned_); }

 private:
  bool was_on_ = at::globalContext().deterministicAlgorithms();
  bool only_warned_ = at::globalContext().deterministicAlgorithmsWarnOnly();
};

}  // namespace

SoftmaxAttention::SoftmaxAttention(Tensor q, Tensor k, Tensor v, Segments queries, Segments keys,
                                   Numerics numerics, int64_t window, kernels::AttentionMask mask)
    : q_(std::move(q)),
      k_(std::move(k)),
      v_(std::move(v)),
      queries_(std::move(queries)),
      keys_(std::move(keys)),
      numerics_(numerics),
      mask_(mask) {
  if (window > 0 && window < keys_.max_length) {
    TORCH_CHECK(numerics == Numerics::kFast, "exact mode has no sliding window");
    window_left_ = window - 1;
    window_right_ = 0;
  }
  if (!is_wide() && !is_narrow() && !needs_exact_kernel()) {
    std::tie(output_, log_sums_, std::ignore, std::ignore, std::ignore) =
        at::_flash_attention_forward(q_, k_, v_, queries_.device_boundaries,
                                     keys_.device_boundaries, queries_.max_length, keys_.max_length,
                                     /*dropout_p=*/0.0, is_causal(), /*return_debug_mask=*/false,
                                     /*scale=*/std::nullopt, window_left_, window_right_);
    return;
  }
  const std::vector<AttentionChunk> chunks = list_chunks(queries_, queries_, keys_);
  pairs_ = chunks.back().first_pair + chunks.back().visible_key_chunks();
  const auto work = [&](const AttentionChunk& chunk) {
    return is_causal() ? chunk.visible_key_chunks() : chunk.key_count;
  };
  const bool takes_two_chunks = is_narrow() || (is_wide() && has_odd_groups());
  query_chunks_ =
      upload_by_work(takes_two_chunks ? even_chunks(chunks) : chunks, work, q_.device());
  output_ = empty(q_, q_.sizes());
  log_sums_ = empty(q_, {q_.size(1), q_.size(0)}, at::kFloat);
  if (is_wide()) {
    kernels::wide_attention_forward(describe(), stream());
  } else if (is_narrow()) {
    kernels::narrow_attention_forward(describe(), stream());
  } else {
    kernels::exact_attention(describe(), stream());
  }
}

void SoftmaxAttention::add_sinks(const Tensor& sinks) {
  const Tensor by_head = sinks.detach().unsqueeze(1);
  output_.mul_((log_sums_ - by_head).sigmoid_().t().unsqueeze(2));
  log_sums_ = at::logaddexp(log_sums_, by_head);
}

Tensor SoftmaxAttention::sink_gradients(const Tensor& sinks, const Tensor& d_output) const {
  const Tensor along_output = (d_output * output_).sum(2, /*keepdim=*/false, at::kFloat);
  return -((sinks.detach().unsqueeze(1) - log_sums_).exp_() * along_output.t()).sum(1);
}

bool SoftmaxAttention::is_wide() const {
  return is_causal() && !window_left_ && q_.size(2) == kernels::kWideHead &&
         (!has_odd_groups() || numerics_ == Numerics::kFast) && kernels::use_hopper_kernels();
}

bool SoftmaxAttention::is_narrow() const {
  return !window_left_ && q_.size(2) <= kernels::kWideHead / 2 && !needs_exact_kernel() &&
         kernels::use_hopper_kernels();
}

kernels::PackedAttention SoftmaxAttention::describe() const {
  return {
      .q = input(q_),
      .k = input(k_),
      .v = input(v_),
      .output = cuda::output(output_),
      .log_sums = pointer(log_sums_),
      .query_rows = narrow_int(q_.size(0)),
      .key_rows = narrow_int(k_.size(0)),
      .query_heads = narrow_int(q_.size(1)),
      .key_heads = narrow_int(k_.size(1)),
      .width = narrow_int(q_.size(2)),
      .query_chunks = chunks_in(query_chunks_),
      .query_chunk_count = narrow_int(query_chunks_.size(0)),
      .mask = mask_,
  };
}

SoftmaxAttention::Gradients SoftmaxAttention::flash_backward(const Tensor& d_output) const {
  std::optional<DeterministicAten> deterministic;
  if (numerics_ == Numerics::kExact) {
    deterministic.emplace();
  }
  const Tensor unused_dropout_state =
      at::zeros({2}, q_.options().dtype(at::kLong)).view(at::kUInt64);
  const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
      d_output, q_, k_, v_, output_, log_sums_, queries_.device_boundaries, keys_.device_boundaries,
      queries_.max_length, keys_.max_length, /*dropout_p=*/0.0, is_causal(), unused_dropout_state,
      unused_dropout_state, /*scale=*/std::nullopt, window_left_, window_right_);
  return {d_q, d_k, d_v};
}

SoftmaxAttention::Gradients SoftmaxAttention::backward(const Tensor& d_output) const {
  if (is_narrow() && numerics_ == Numerics::kFast) {
    return narrow_backward(d_output);
  }
  const bool has_room = pairs_ * q_.size(1) * kernels::kPairBytes <= kMaxPairScratchBytes;
  return is_wide() && has_room ? wide_backward(d_output) : flash_backward(d_output);
}

SoftmaxAttention::Gradients SoftmaxAttention::narrow_backward(const Tensor& d_output) const {
  const Tensor query_chunks = upload_list(list_chunks(queries_, queries_, keys_), q_.device());
  kernels::PackedAttention op = describe();
  op.query_chunks = chunks_in(query_chunks);
  op.query_chunk_count = narrow_int(query_chunks.size(0));

  const std::vector<AttentionChunk> chunks = even_chunks(list_chunks(keys_, queries_, keys_));
  const Tensor key_chunks = upload_list(chunks, q_.device());
  const Tensor work = upload_list(schedule(chunks, op.key_heads, is_causal()), q_.device());
  const Tensor query_scratch =
      empty(q_, {op.query_chunk_count, op.query_heads, kernels::kQueryChunkBytes}, at::kByte);
  const Tensor d_q_sums =
      empty(q_, {op.query_chunk_count, op.query_heads, kernels::kChunkRows, op.width}, at::kFloat);
  Gradients grads = {empty(q_, q_.sizes()), empty(k_, k_.sizes()), empty(v_, v_.sizes())};
  const kernels::NarrowAttentionBackward pass = {
      .d_output = input(d_output),
      .key_chunks = chunks_in(key_chunks),
      .work = static_cast<const kernels::KeyWork*>(work.const_data_ptr()),
      .work_count = narrow_int(work.size(0)),
      .query_scratch = query_scratch.data_ptr(),
      .d_q_sums = pointer(d_q_sums),
      .d_q = cuda::output(grads.q),
      .d_k = cuda::output(grads.k),
      .d_v = cuda::output(grads.v),
  };
  kernels::narrow_attention_backward(op, pass, stream());
  return grads;
}

SoftmaxAttention::Gradients SoftmaxAttention::wide_backward(const Tensor& d_output) const {
  const int64_t heads = q_.size(1);
  const Tensor key_chunks =
      upload_by_work(list_chunks(keys_, queries_, keys_), seeing_chunks, q_.device());
  const Tensor all_query_chunks =
      has_odd_groups() ? upload_list(list_chunks(queries_, queries_, keys_), q_.device())
                       : query_chunks_;
  const Tensor query_scratch =
      empty(q_, {all_query_chunks.size(0), heads, kernels::kQueryChunkBytes}, at::kByte);
  const Tensor pair_scratch = empty(q_, {pairs_, heads, kernels::kPairBytes}, at::kByte);
  Gradients grads = {empty(q_, q_.sizes()), empty(k_, k_.sizes()), empty(v_, v_.sizes())};
  const kernels::WideAttentionBackward pass = {
      .d_output = input(d_output),
      .key_chunks = chunks_in(key_chunks),
      .key_chunk_count = narrow_int(key_chunks.size(0)),
      .all_query_chunks = chunks_in(all_query_chunks),
      .all_query_chunk_count = narrow_int(all_query_chunks.size(0)),
      .query_scratch = query_scratch.data_ptr(),
      .pair_scratch = pair_scratch.data_ptr(),
      .d_q = cuda::output(grads.q),
      .d_k = cuda::output(grads.k),
      .d_v = cuda::output(grads.v),
  };
  kernels::wide_attention_backward(describe(), pass, stream());
  return grads;
}

}  // namespace inphase::ops::cuda
