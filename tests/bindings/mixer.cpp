// The sequence mixers of `inphase._testing`, over a packed batch or through a cache.

#include <numeric>

#include "core/device.h"
#include "kernels/delta_recent.h"
#include "ops/attention.h"
#include "ops/delta_net.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

using namespace pybind11::literals;
using kernels::kPageTokens;

/// Each segment's length and parent.
using Tree = std::vector<std::pair<size_t, int64_t>>;
using Mixer = std::function<Tensor(const Tensor& rows, const ops::Batch& batch)>;

constexpr int32_t kSlot = 1;

Tensor run_packed(const Mixer& mixer, const Tensor& rows, const Tree& tree, int64_t conv_width,
                  ops::Numerics numerics) {
  const Tokens tokens(rows.size(0));
  std::vector<ops::Span> spans;
  for (const auto& [length, parent] : tree) {
    spans.push_back({.tokens = std::span(tokens).first(length), .parent = parent});
  }
  return mixer(rows, ops::make_batch(spans, conv_width, rows.device(), numerics));
}

/// A speculative step over `rows`, of which the first `1 + right` stand. After those come a wrong
/// guess and padding, as far as there is room, and then a sequence that is all padding.
Tensor run_draft(const Mixer& mixer, const Tensor& rows, int32_t position, int32_t right,
                 int32_t width, const Tensor& pages) {
  const at::Device device = rows.device();
  const Tensor input = -rows[position].repeat({2 * int64_t{width}, 1});
  input.narrow(0, 0, 1 + right).copy_(rows.narrow(0, position, 1 + right));
  Tokens positions(input.size(0), -1);
  const int64_t real = std::min<int64_t>({right + 2, width, rows.size(0) - position});
  std::iota(positions.begin(), positions.begin() + real, position);
  ops::Drafts drafts = {.width = width};
  const Tensor output = mixer(input, {.positions = upload(positions, device),
                                      .slots = upload(Tokens(input.size(0), kSlot), device),
                                      .page_table = pages.repeat({input.size(0), 1}),
                                      .drafts = &drafts});
  ops::commit_drafts(drafts, upload(std::vector<int64_t>{right, 0}, device));
  return output.narrow(0, 0, 1 + right);
}

/// One sequence: a prefill, then decode steps. On a GPU each has a padding row too, and with a
/// `draft_width` two in three are speculative, with every number of right guesses in turn.
Tensor run_cached(const Mixer& mixer, const Tensor& rows, int32_t prefilled, int64_t conv_width,
                  ops::Numerics numerics, int32_t draft_width) {
  const at::Device device = rows.device();
  const auto length = static_cast<int32_t>(rows.size(0));
  const Tokens tokens(length);
  std::vector<int32_t> pages(ceil_div(length, kPageTokens));
  std::iota(pages.rbegin(), pages.rend(), 0);
  const auto prefill = [&](int32_t first, int32_t count) {
    const ops::Span span = {std::span(tokens).first(count), -1, first, kSlot, pages};
    return mixer(rows.narrow(0, first, count),
                 ops::make_batch({span}, conv_width, device, numerics));
  };
  const auto decode = [&](int32_t position) {
    const ops::Batch batch = {.numerics = numerics,
                              .positions = upload(Tokens{position, -1}, device),
                              .slots = upload(Tokens{kSlot, kSlot + 1}, device),
                              .page_table = upload(pages, device).repeat({2, 1})};
    return mixer(rows[position].repeat({2, 1}), batch).narrow(0, 0, 1);
  };
  Tensors outputs;
  if (prefilled > 0) {
    outputs.push_back(prefill(0, prefilled));
  }
  for (int32_t position = prefilled, step = 0; position < length; ++step) {
    if (draft_width > 0 && step % 3 < 2) {
      const int32_t right = std::min(step % draft_width, length - position - 1);
      outputs.push_back(
          run_draft(mixer, rows, position, right, draft_width, upload(pages, device)));
    } else {
      outputs.push_back(device.is_cuda() ? decode(position) : prefill(position, 1));
    }
    position += static_cast<int32_t>(outputs.back().size(0));
  }
  return at::cat(outputs);
}

Tensor delta_net(const Tensor& projected, const Tensors& weights, int64_t key_heads,
                 const Tree& tree, bool exact, std::optional<int32_t> prefilled,
                 int32_t draft_width) {
  const int64_t width = weights[3].size(0);
  const int64_t heads = weights[1].size(0);
  const ops::DeltaNetShape shape = {key_heads, heads, width, width, weights[0].size(2), 1e-6F};
  ops::DeltaNetCache cache;
  const auto mixer = [&](const Tensor& rows, const ops::Batch& batch) {
    return ops::delta_net(rows, {weights[0], weights[1], weights[2], weights[3]}, shape, batch,
                          cache);
  };
  if (!prefilled) {
    return run_packed(mixer, projected, tree, shape.conv_width, numerics_of(exact));
  }
  const int64_t recent_floats =
      (exact ? sizeof(kernels::OpenChunk) : sizeof(kernels::PendingWrites)) / sizeof(float);
  cache = {projected.new_zeros({kSlot + 1, shape.conv_width, shape.conv_columns()}),
           weights[0].new_zeros({kSlot + 1, heads, width, width}),
           weights[0].new_zeros({kSlot + 1, heads, recent_floats})};
  return run_cached(mixer, projected, *prefilled, shape.conv_width, numerics_of(exact),
                    draft_width);
}

/// `heads` is the query heads, the key heads and their width.
Tensor attention(const Tensor& projected, const Tensors& norms, const Tensor& frequencies,
                 std::array<int64_t, 3> heads, bool gated, const Tree& tree, bool exact,
                 std::optional<int32_t> prefilled, int32_t draft_width, int64_t window,
                 const std::optional<Tensor>& sinks) {
  ops::AttentionShape shape = {heads[0], heads[1], heads[2], gated, {.weight_offset = 1}};
  shape.window = window;
  ops::AttentionWeights weights = {.rope_frequencies = frequencies,
                                   .sinks = sinks.value_or(Tensor())};
  if (!norms.empty()) {
    weights.query_norm = norms[0];
    weights.key_norm = norms[1];
  }
  ops::AttentionCache cache;
  const auto mixer = [&](const Tensor& rows, const ops::Batch& batch) {
    return ops::attention(rows, weights, shape, batch, cache);
  };
  if (!prefilled) {
    return run_packed(mixer, projected, tree, 0, numerics_of(exact));
  }
  // What was never written must never be read.
  cache.keys =
      window > 0
          ? projected.new_full({kSlot + 1, ops::ring_rows(window), heads[1], heads[2]}, NAN)
          : projected.new_full({round_up(projected.size(0), kPageTokens), heads[1], heads[2]}, NAN);
  cache.values = cache.keys.clone();
  return run_cached(mixer, projected, *prefilled, 0, numerics_of(exact), draft_width);
}

}  // namespace

void bind_mixer_testing(py::module_& testing) {
  // With `prefilled` the rows are one sequence, and the tree is ignored.
  testing.def("delta_net", delta_net, "projected"_a, "weights"_a, "key_heads"_a, "tree"_a,
              "exact"_a = false, "prefilled"_a = py::none(), "draft_width"_a = 0, WithoutGil());
  testing.def("attention", attention, "projected"_a, "norms"_a, "frequencies"_a, "heads"_a,
              "gated"_a, "tree"_a, "exact"_a = false, "prefilled"_a = py::none(),
              "draft_width"_a = 0, "window"_a = 0, "sinks"_a = py::none(), WithoutGil());
}

}  // namespace inphase::bindings
