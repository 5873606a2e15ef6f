#include "train/packing.h"

#include <algorithm>

#include "core/device.h"
#include "core/error.h"
#include "train/target_masks.h"

namespace inphase {
namespace {

/// An example's inputs, split into its shared prefix and its own tokens.
struct Piece {
  const Example* example;
  std::span<const int32_t> prefix;
  std::span<const int32_t> own;
  int64_t first_target;

  int64_t inputs() const { return std::ssize(prefix) + std::ssize(own); }
};

using Pieces = std::span<const Piece>;

Piece cut(const Model& model, const Example& example, int64_t first_target) {
  const size_t inputs = example.last_target();
  const int64_t wanted = model.mesh().cp.size() == 1 ? example.shared_tokens : 0;
  const int64_t alignment = model.span_alignment();
  const size_t shared = std::min<size_t>(wanted, inputs - 1) / alignment * alignment;
  const std::span<const int32_t> tokens(example.tokens.data(), inputs);
  return {&example, tokens.first(shared), tokens.subspan(shared), first_target};
}

bool share_prefix(const Piece& a, const Piece& b) {
  return !a.prefix.empty() && std::ranges::equal(a.prefix, b.prefix) &&
         first_difference(a.example->images, b.example->images) >= std::ssize(a.prefix);
}

/// The spans of a microbatch, roots first, and for each piece the span of its own tokens.
struct Layout {
  std::vector<ops::Span> spans;
  std::vector<size_t> own_span;
};

Layout lay_out(Pieces pieces) {
  Layout layout = {.own_span = std::vector<size_t>(pieces.size())};
  std::vector<std::pair<size_t, int64_t>> children;  // each a piece and its parent
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = pieces[i];
    const Images& images = piece.example->images;
    const bool follows = i > 0 && share_prefix(pieces[i - 1], piece);
    const bool leads = !follows && i + 1 < pieces.size() && share_prefix(piece, pieces[i + 1]);
    if (leads) {
      layout.spans.push_back({.tokens = piece.prefix, .images = images});
    }
    if (leads || follows) {
      children.emplace_back(i, std::ssize(layout.spans) - 1);
    } else {
      layout.own_span[i] = layout.spans.size();
      layout.spans.push_back({.tokens = {piece.prefix.begin(), piece.own.end()}, .images = images});
    }
  }
  for (const auto& [piece, parent] : children) {
    layout.own_span[piece] = layout.spans.size();
    layout.spans.push_back(
        {.tokens = pieces[piece].own, .parent = parent, .images = pieces[piece].example->images});
  }
  return layout;
}

/// Adds a sequence without targets, if CP's ranks would otherwise get unequal or too few rows.
/// The span points into the result.
Tokens pad(const Model& model, std::vector<ops::Span>& spans) {
  int64_t rows = 0;
  for (const ops::Span& span : spans) {
    rows += std::ssize(span.tokens);
  }
  const int64_t ranks = model.mesh().cp.size();
  const int64_t padded =
      std::max(round_up(rows, ranks), ranks > 1 ? ranks * ops::kLeastShardRows : 1);
  Tokens padding(padded - rows, 0);
  if (!padding.empty()) {
    spans.push_back({.tokens = padding});
  }
  return padding;
}

/// The row of a piece's input, given where the spans start.
int64_t row_of(const Layout& layout, const std::vector<int32_t>& starts, Pieces pieces,
               size_t piece, int64_t input) {
  const size_t own = layout.own_span[piece];
  const int64_t parent = layout.spans[own].parent;
  const int64_t inherited = parent < 0 ? 0 : std::ssize(pieces[piece].prefix);
  return input < inherited ? starts[parent] + input : starts[own] + input - inherited;
}

/// Fills in the row counts and replayed routes of `own_rows`, if routers or indexers need them.
void describe_rows(const Model& model, Pieces pieces, const Layout& layout,
                   const std::vector<int32_t>& starts, Range own_rows, ops::Batch& batch) {
  const bool replays = !pieces.empty() && !pieces.front().example->routes.empty();
  if (!replays && !model.tuning().needs_row_counts()) {
    return;
  }
  const int64_t layers = model.config().layers;
  const int64_t width = replays ? layers * model.routing().per_token : 0;
  std::vector<float> counts(own_rows.size);
  std::vector<int32_t> routes(own_rows.size * width, -1);
  for (size_t i = 0; i < pieces.size(); ++i) {
    for (int64_t input = 0; input < pieces[i].inputs(); ++input) {
      const int64_t row = row_of(layout, starts, pieces, i, input) - own_rows.begin;
      if (row >= 0 && row < own_rows.size) {
        ++counts[row];
        std::ranges::copy(pieces[i].example->routes.subspan(input * width, width),
                          routes.begin() + row * width);
      }
    }
  }
  batch.row_counts = upload(counts, model.device());
  if (replays) {
    batch.routing.given = upload(routes, model.device()).view({own_rows.size, layers, -1});
  }
}

Microbatch make_microbatch(const Model& model, Pieces pieces) {
  Layout layout = lay_out(pieces);
  const Tokens padding = pad(model, layout.spans);
  const ops::Batch whole = model.make_batch(layout.spans);
  const std::vector<int32_t>& starts = whole.segments.boundaries;
  const RankGroup& cp = model.mesh().cp;
  const Range own_rows = {starts.back() / cp.size() * cp.rank(), starts.back() / cp.size()};
  Microbatch microbatch = {.batch = cp.size() == 1
                                        ? whole
                                        : ops::take_shard(whole, own_rows.begin, own_rows.size,
                                                          model.cache_layout().conv_width),
                           .first_target = pieces.empty() ? 0 : pieces.front().first_target};
  describe_rows(model, pieces, layout, starts, own_rows, microbatch.batch);

  Tokens targets;
  std::vector<TargetPlace> places;
  std::vector<int64_t> rows;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Example& example = *pieces[i].example;
    for (int64_t input = 0; input + 1 < std::ssize(example.tokens); ++input) {
      if (!example.is_target(input + 1)) {
        continue;
      }
      const int64_t row = row_of(layout, starts, pieces, i, input);
      if (row < own_rows.begin) {
        ++microbatch.first_target;
      } else if (row < own_rows.end()) {
        targets.push_back(example.tokens[input + 1]);
        places.push_back({&example, input + 1});
        rows.push_back(row - own_rows.begin);
      }
    }
  }
  microbatch.targets = upload(targets, model.device());
  microbatch.target_masks = target_masks(places);
  if (whole.levels.size() > 1 || std::ssize(rows) != own_rows.size) {
    microbatch.target_rows = upload(rows, model.device());
  }
  return microbatch;
}

/// The rows that a piece adds after those before it.
int64_t added_rows(Pieces pieces, size_t index) {
  const bool shares = index > 0 && share_prefix(pieces[index - 1], pieces[index]);
  return std::ssize(pieces[index].own) + (shares ? 0 : std::ssize(pieces[index].prefix));
}

/// The examples that have targets, with their numbers of targets and of inputs.
struct Cuts {
  Cuts(const Model& model, std::span<const Example> examples) {
    for (size_t index = 0; index < examples.size(); ++index) {
      const Example& example = examples[index];
      model.check_tokens(example.tokens, "sequence", index);
      model.check_images(example.images, std::ssize(example.tokens), "sequence", index);
      require(example.loss_mask.empty() || example.loss_mask.size() == example.tokens.size(),
              "sequence ", index, " has ", example.tokens.size(), " tokens but a loss mask of ",
              example.loss_mask.size());
      if (const int64_t count = example.target_count(); count > 0) {
        pieces.push_back(cut(model, example, targets));
        targets += count;
        inputs += pieces.back().inputs();
      }
    }
  }

  std::vector<Piece> pieces;
  int64_t targets = 0;
  int64_t inputs = 0;
};

/// What one more microbatch costs, in rows. It outweighs any rows where it reads the weights of all
/// experts again, or gathers all weights.
int64_t microbatch_overhead(const Model& model) {
  return model.routing().experts > 0 || model.mesh().layout.fsdp ? int64_t{1} << 32 : 192;
}

/// Cuts the pieces into runs of at most `max_rows` rows, or of one piece and those that join it.
///
/// A cut inside a group computes its prompt once more, so a full microbatch is not always best.
/// Dynamic programming finds the cuts with the least work, and of those the latest.
std::vector<Pieces> fill(Pieces pieces, int64_t max_rows, const Model& model) {
  require(max_rows > 0, "microbatch_tokens must be positive, but is ", max_rows);
  max_rows *= model.mesh().cp.size();
  const int64_t overhead = microbatch_overhead(model);
  const size_t count = pieces.size();
  std::vector<int64_t> added(count);
  std::vector<int64_t> least_work(count + 1);  // of the pieces from each one on
  std::vector<size_t> run_end(count);          // of the run that starts at each
  for (size_t begin = count; begin-- > 0;) {
    added[begin] = added_rows(pieces, begin);
    int64_t rows = 0;
    for (size_t end = begin + 1; end <= count; ++end) {
      rows += end == begin + 1 ? pieces[begin].inputs() : added[end - 1];
      const bool has_run = run_end[begin] > 0;
      if (has_run && rows > max_rows) {
        break;
      }
      const bool may_end = end == count || !pieces[end].example->joins_previous;
      const int64_t work = overhead + rows + least_work[end];
      if (may_end && (!has_run || work <= least_work[begin])) {
        least_work[begin] = work;
        run_end[begin] = end;
      }
    }
  }
  std::vector<Pieces> runs;
  for (size_t begin = 0; begin < count; begin = run_end[begin]) {
    runs.push_back(pieces.subspan(begin, run_end[begin] - begin));
  }
  return runs;
}

/// What the ranks of DP have between them.
struct StepSize {
  int64_t targets = 0;
  int64_t inputs = 0;
  int64_t most_runs = 0;
};

std::vector<Microbatch> make_microbatches(const Model& model, std::vector<Pieces> runs,
                                          StepSize step) {
  // Replicas run collectives in their last microbatch, and under FSDP or EP in every one.
  const bool in_step = model.mesh().layout.fsdp || model.mesh().ep.size() > 1;
  const int64_t least = in_step ? step.most_runs : std::min<int64_t>(step.most_runs, 1);
  runs.resize(std::max(std::ssize(runs), least));

  std::vector<Microbatch> microbatches;
  microbatches.reserve(runs.size());
  for (const Pieces run : runs) {
    Microbatch& microbatch = microbatches.emplace_back(make_microbatch(model, run));
    microbatch.numbered_targets = microbatch.step_targets = step.targets;
    microbatch.batch.step_rows = step.inputs;
  }
  return microbatches;
}

}  // namespace

int64_t Example::target_count() const {
  int64_t count = 0;
  for (size_t index = 0; index < tokens.size(); ++index) {
    count += is_target(index) ? 1 : 0;
  }
  return count;
}

int64_t Example::last_target() const {
  int64_t index = std::ssize(tokens) - 1;
  while (!is_target(index)) {
    --index;
  }
  return index;
}

std::vector<int64_t> added_rows(const Model& model, std::span<const Example> examples) {
  const Cuts cuts(model, examples);
  std::vector<int64_t> rows(examples.size());
  for (size_t index = 0; index < cuts.pieces.size(); ++index) {
    rows[cuts.pieces[index].example - examples.data()] = added_rows(cuts.pieces, index);
  }
  return rows;
}

std::vector<Range> even_runs(std::span<const int64_t> sizes, int64_t count) {
  const int64_t total = c10::sum_integers(sizes);
  std::vector<Range> runs;
  for (int64_t run = 1, end = 0, sum = 0; run <= count; ++run) {
    const int64_t begin = end;
    while (end < std::ssize(sizes) &&
           (run == count || (sum + sizes[end] / 2) * count < total * run)) {
      sum += sizes[end++];
    }
    runs.push_back({begin, end - begin});
  }
  return runs;
}

std::vector<Microbatch> pack(const Model& model, std::span<const Example> examples,
                             int64_t max_rows) {
  const Mesh& mesh = model.mesh();
  const Cuts cuts(model, examples);
  std::vector<int64_t> rows(cuts.pieces.size());
  for (size_t index = 0; index < rows.size(); ++index) {
    rows[index] = added_rows(cuts.pieces, index);
  }
  std::vector<std::vector<Pieces>> runs;  // of each rank of DP
  StepSize step = {cuts.targets, cuts.inputs};
  for (const Range& share : even_runs(rows, mesh.dp.size())) {
    runs.push_back(fill(Pieces(cuts.pieces).subspan(share.begin, share.size), max_rows, model));
    step.most_runs = std::max(step.most_runs, std::ssize(runs.back()));
  }
  return make_microbatches(model, runs[mesh.dp.rank()], step);
}

std::vector<Microbatch> pack_own(const Model& model, std::span<const Example> examples,
                                 int64_t max_rows) {
  const Mesh& mesh = model.mesh();
  const Cuts cuts(model, examples);
  const std::vector<Pieces> runs = fill(cuts.pieces, max_rows, model);
  const Tensor sums = at::tensor({cuts.targets, cuts.inputs});
  mesh.dp.sum_on_host(sums);
  std::vector<Microbatch> microbatches = make_microbatches(
      model, runs,
      {sums[0].item<int64_t>(), sums[1].item<int64_t>(), -mesh.dp.least(-std::ssize(runs))});
  for (Microbatch& microbatch : microbatches) {
    microbatch.numbered_targets = cuts.targets;
    microbatch.of_own_share = true;
  }
  return microbatches;
}

}  // namespace inphase
