#include "rl/row_passes.h"

#include <algorithm>

#include "core/device.h"

namespace inphase {
namespace {

constexpr int64_t kLeastSharedTokens = 8;

/// The last token of a row is never shared, so that each row has a target of its own.
int64_t common_prefix(const Row& a, const Row& b) {
  const int64_t equal = std::ranges::mismatch(a.tokens, b.tokens).in1 - a.tokens.begin();
  return std::min({equal, first_difference(a.images, b.images), std::ssize(a.tokens) - 1,
                   std::ssize(b.tokens) - 1});
}

struct SharingRun {
  int64_t rows = 1;
  int64_t shared_tokens = 0;
};

/// Finds the rows from `first` on that share a prefix. A row joins unless the shorter prefix costs
/// more than the row saves, so a run spans a group but not the next one with the same system
/// prompt.
SharingRun find_run(const Rows& rows, int64_t first) {
  SharingRun run = {1, std::ssize(rows[first].tokens)};
  for (; first + run.rows < std::ssize(rows); ++run.rows) {
    const int64_t shared =
        std::min(run.shared_tokens, common_prefix(rows[first], rows[first + run.rows]));
    if (shared < kLeastSharedTokens || run.rows * shared < (run.rows - 1) * run.shared_tokens) {
      break;
    }
    run.shared_tokens = shared;
  }
  return run.rows > 1 ? run : SharingRun();
}

/// Rows packed into microbatches. A shared-prefix token without a loss is not a target, and reuses
/// the log-probability of the same token in the run's first row.
struct PackedRows {
  PackedRows(Trainer& trainer, const Rows& rows, const Tensor& weights = {}) {
    int64_t tokens = 0;
    for (const Row& row : rows) {
      require(!row.tokens.empty(), "a row has no tokens");
      tokens += std::ssize(row.tokens) - 1;
    }
    const Tensor has_loss = weights.defined() ? weights != 0 : at::zeros({tokens}, at::kBool);
    require(has_loss.numel() == tokens, "got ", has_loss.numel(), " weights for ", tokens,
            " tokens");
    for (int64_t first = 0; first < std::ssize(rows);) {
      const SharingRun run = find_run(rows, first);
      const int64_t leader = targets;
      for (int64_t member = 0; member < run.rows; ++member) {
        add(rows[first++], run.shared_tokens, member > 0 ? leader : -1,
            has_loss.const_data_ptr<bool>());
      }
    }
    microbatches = trainer.pack(std::move(examples_));
  }

  Tensor by_token(const Tensor& by_target) const {
    return by_target.cpu().index_select(0, at::tensor(at::ArrayRef(target_of_token)));
  }

  std::vector<Microbatch> microbatches;
  int64_t targets = 0;
  std::vector<int64_t> target_of_token;

  // The targets that have a loss, and how many of them each row has.
  std::vector<int64_t> trained_targets;
  std::vector<int64_t> trained_lengths;

 private:
  /// `leader` is the first target of the run's first row, or -1 if this is that row.
  void add(const Row& row, int64_t shared_tokens, int64_t leader, const bool* has_loss) {
    Example& example = examples_.emplace_back(
        Example{row.tokens, std::vector<uint8_t>(row.tokens.size(), 1), shared_tokens});
    example.images = row.images;
    trained_lengths.push_back(0);
    for (int64_t position = 1; position < std::ssize(row.tokens); ++position) {
      if (has_loss[target_of_token.size()]) {
        trained_targets.push_back(targets);
        ++trained_lengths.back();
      } else if (leader >= 0 && position < shared_tokens) {
        example.loss_mask[position] = 0;
        target_of_token.push_back(leader + position - 1);
        continue;
      }
      target_of_token.push_back(targets++);
    }
  }

  std::vector<Example> examples_;
};

/// Passes only the trained targets to a loss, and records the log-probabilities of all targets.
class LossOnTrained : public TokenLoss {
 public:
  LossOnTrained(const TokenLoss& loss, const PackedRows& rows, at::Device device)
      : loss_(loss),
        trained_(rows.trained_targets),
        trained_on_device_(upload(trained_, device)),
        logprobs_(at::zeros({rows.targets}, at::device(device).dtype(at::kFloat))) {}

  Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const override {
    logprobs_.narrow(0, first, logprobs.size(0)).copy_(logprobs.detach());
    const auto count_before = [&](int64_t target) {
      return std::ranges::lower_bound(trained_, target) - trained_.begin();
    };
    const int64_t begin = count_before(first);
    const Tensor own = trained_on_device_.slice(0, begin, count_before(first + logprobs.size(0)));
    const Tensor rows = own - first;
    return loss_(logprobs.index_select(0, rows), entropy.index_select(0, rows), begin);
  }

  bool depends_on_entropy() const override { return loss_.depends_on_entropy(); }
  const Tensor& logprobs() const { return logprobs_; }

 private:
  const TokenLoss& loss_;
  const std::vector<int64_t>& trained_;
  Tensor trained_on_device_;
  Tensor logprobs_;
};

RowResult backward(Trainer& trainer, const PackedRows& rows, const TokenLoss& loss,
                   const MetricSums& sums, ops::Distribution distribution) {
  const LossOnTrained recorded(loss, rows, trainer.model().device());
  Metrics metrics = trainer.forward_backward(rows.microbatches, recorded, distribution);
  metrics.merge(sums.read(trainer.mesh()));
  metrics.try_emplace("train/loss", 0);
  gather_scores(trainer.mesh(), recorded.logprobs());
  return {rows.by_token(recorded.logprobs()), metrics};
}

}  // namespace

Tensor forward_rows(Trainer& trainer, const Rows& rows, ops::Distribution distribution) {
  const PackedRows packed(trainer, rows);
  return packed.by_token(trainer.forward(packed.microbatches, distribution).logprobs);
}

RowResult backward_cross_entropy(Trainer& trainer, const Rows& rows, const Tensor& weights,
                                 ops::Distribution distribution) {
  const PackedRows packed(trainer, rows, weights);
  MetricSums sums;
  const Tensor trained = weights.masked_select(weights != 0).to(at::kFloat);
  const SupervisedLoss loss(upload(trained, trainer.model().device()), sums);
  return backward(trainer, packed, loss, sums, distribution);
}

RowResult backward_policy_loss(Trainer& trainer, const Rows& rows, const PolicyTargets& targets,
                               const PolicyLossOptions& options, ops::Distribution distribution) {
  const PackedRows packed(trainer, rows, targets.weights);
  const Tensor has_loss = targets.weights != 0;
  const auto trained = [&](const Tensor& values) {
    return values.defined() ? values.masked_select(has_loss).to(at::kDouble) : Tensor();
  };
  PolicyTargets own = {.weights = trained(targets.weights),
                       .advantages = trained(targets.advantages),
                       .old_logprobs = trained(targets.old_logprobs)};
  if (options.looks_at_sequences() && own.old_logprobs.defined()) {
    own.current_logprobs =
        trained(packed.by_token(trainer.forward(packed.microbatches, distribution).logprobs));
  }
  MetricSums sums;
  const PolicyLoss loss(own, Sequences(packed.trained_lengths), options, trainer.model().device(),
                        sums);
  return backward(trainer, packed, loss, sums, distribution);
}

Metrics backward_from(Trainer& trainer, const Rows& rows, const Tensor& d_logprobs,
                      ops::Distribution distribution) {
  const PackedRows packed(trainer, rows);
  const Tensor by_target = at::zeros({packed.targets}, at::kDouble)
                               .index_add_(0, at::tensor(at::ArrayRef(packed.target_of_token)),
                                           d_logprobs.to(at::kDouble));
  const GivenGradient loss({by_target}, trainer.model().device());
  return trainer.forward_backward(packed.microbatches, loss, distribution);
}

}  // namespace inphase
