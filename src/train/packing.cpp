#include "train/packing.h"

#include <algorithm>

#include "core/device.h"
#include "core/error.h"

namespace inphase {
namespace {

/// An example's inputs, cut into the part that it shares and its own.
struct Piece {
  const Example* example;
  std::span<const int32_t> prefix;
  std::span<const int32_t> own;
};

Piece cut(const Example& example, int64_t alignment) {
  size_t inputs = example.tokens.size() - 1;
  while (!example.is_target(inputs)) {
    --inputs;
  }
  const size_t shared = std::min<size_t>(example.shared_tokens, inputs - 1) / alignment * alignment;
  const std::span<const int32_t> tokens(example.tokens.data(), inputs);
  return {&example, tokens.first(shared), tokens.subspan(shared)};
}

bool share_prefix(const Piece& a, const Piece& b) {
  return !a.prefix.empty() && std::ranges::equal(a.prefix, b.prefix);
}

/// The spans of a microbatch, roots first, and for each piece the span of its own tokens.
struct Layout {
  std::vector<ops::Span> spans;
  std::vector<size_t> own_span;
};

Layout lay_out(const std::vector<Piece>& pieces) {
  Layout layout = {.own_span = std::vector<size_t>(pieces.size())};
  std::vector<std::pair<size_t, int64_t>> children;  // each a piece and its parent
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = pieces[i];
    const bool follows = i > 0 && share_prefix(pieces[i - 1], piece);
    const bool leads = !follows && i + 1 < pieces.size() && share_prefix(piece, pieces[i + 1]);
    if (leads) {
      layout.spans.push_back({.tokens = piece.prefix});
    }
    if (leads || follows) {
      children.emplace_back(i, std::ssize(layout.spans) - 1);
    } else {
      layout.own_span[i] = layout.spans.size();
      layout.spans.push_back({.tokens = {piece.prefix.begin(), piece.own.end()}});
    }
  }
  for (const auto& [piece, parent] : children) {
    layout.own_span[piece] = layout.spans.size();
    layout.spans.push_back({.tokens = pieces[piece].own, .parent = parent});
  }
  return layout;
}

Microbatch make_microbatch(const Model& model, const std::vector<Piece>& pieces,
                           int64_t first_target) {
  const Layout layout = lay_out(pieces);
  Microbatch microbatch = {.batch = model.make_batch(layout.spans), .first_target = first_target};
  const std::vector<int32_t>& starts = microbatch.batch.segments.boundaries;

  Tokens targets;
  std::vector<int64_t> rows;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Example& example = *pieces[i].example;
    const size_t own = layout.own_span[i];
    const int64_t parent = layout.spans[own].parent;
    const int64_t inherited = parent < 0 ? 0 : std::ssize(pieces[i].prefix);
    for (int64_t input = 0; input + 1 < std::ssize(example.tokens); ++input) {
      if (example.is_target(input + 1)) {
        targets.push_back(example.tokens[input + 1]);
        rows.push_back(input < inherited ? starts[parent] + input
                                         : starts[own] + input - inherited);
      }
    }
  }
  microbatch.targets = upload(targets, model.device());
  if (microbatch.batch.levels.size() > 1 || std::ssize(rows) != starts.back()) {
    microbatch.target_rows = upload(rows, model.device());
  }
  return microbatch;
}

}  // namespace

int64_t Example::target_count() const {
  int64_t count = 0;
  for (size_t index = 0; index < tokens.size(); ++index) {
    count += is_target(index) ? 1 : 0;
  }
  return count;
}

std::vector<Microbatch> pack(const Model& model, std::span<const Example> examples,
                             int64_t max_rows) {
  require(max_rows > 0, "microbatch_tokens must be positive, but is ", max_rows);
  std::vector<Microbatch> microbatches;
  std::vector<Piece> pieces;
  int64_t rows = 0;
  int64_t targets = 0;
  const auto flush = [&] {
    if (!pieces.empty()) {
      microbatches.push_back(make_microbatch(model, pieces, targets));
      targets += microbatches.back().targets.size(0);
    }
    pieces.clear();
    rows = 0;
  };

  for (size_t index = 0; index < examples.size(); ++index) {
    const Example& example = examples[index];
    model.check_tokens(example.tokens, "sequence", index);
    require(example.loss_mask.empty() || example.loss_mask.size() == example.tokens.size(),
            "sequence ", index, " has ", example.tokens.size(), " tokens but a loss mask of ",
            example.loss_mask.size());
    if (example.target_count() == 0) {
      continue;
    }
    const Piece piece = cut(example, model.span_alignment());
    const auto new_rows = [&] {
      const bool shares = !pieces.empty() && share_prefix(pieces.back(), piece);
      return std::ssize(piece.own) + (shares ? 0 : std::ssize(piece.prefix));
    };
    if (rows + new_rows() > max_rows) {
      flush();
    }
    rows += new_rows();
    pieces.push_back(piece);
  }
  flush();
  return microbatches;
}

}  // namespace inphase
