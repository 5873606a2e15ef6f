#include "rl/preference_loss.h"

#include "core/device.h"

namespace inphase {
namespace {

using Loss = PreferenceOptions::Loss;

Tensor chosen(const Tensor& of_pairs) {
  return of_pairs.select(1, 0);
}

Tensor rejected(const Tensor& of_pairs) {
  return of_pairs.select(1, 1);
}

Tensor chosen_minus_rejected(const Tensor& of_pairs) {
  return chosen(of_pairs) - rejected(of_pairs);
}

/// The cross-entropy against a label that is wrong with the probability `smoothing`.
Tensor logistic_loss(const Tensor& logits, double smoothing) {
  return -(1 - smoothing) * at::log_sigmoid(logits) - smoothing * at::log_sigmoid(-logits);
}

/// The reward that the method ascribes to each reply.
Tensor implied_rewards(const Tensor& scores, const PreferenceTargets& targets,
                       const PreferenceOptions& options) {
  if (options.loss == Loss::kBradleyTerry) {
    return scores;
  }
  return options.beta *
         (options.loss == Loss::kSimpo ? scores / targets.lengths : scores - targets.reference);
}

Tensor loss_of_each(const Tensor& rewards, const PreferenceTargets& targets,
                    const PreferenceOptions& options) {
  switch (options.loss) {
    case Loss::kSigmoid:
      return logistic_loss(chosen_minus_rejected(rewards), options.label_smoothing);
    case Loss::kIpo:
      return ((chosen_minus_rejected(rewards / targets.lengths) - 0.5) / options.beta).square();
    case Loss::kSimpo:
      return logistic_loss(chosen_minus_rejected(rewards) - options.simpo_gamma,
                           options.label_smoothing);
    case Loss::kKto: {
      const Tensor gain = rewards.squeeze(1) - options.beta * targets.kl;
      return at::where(targets.desirable != 0, options.desirable_weight * at::sigmoid(-gain),
                       options.undesirable_weight * at::sigmoid(gain));
    }
    case Loss::kBradleyTerry:
      break;
  }
  return logistic_loss(chosen_minus_rejected(rewards) - targets.margins, 0) +
         options.center_coef * rewards.sum(1).square();
}

}  // namespace

std::optional<PreferenceOptions> PreferenceOptions::read(const Options& options) {
  const std::string algorithm = options.text("algorithm");
  if (algorithm == "dpo") {
    return PreferenceOptions{.loss = options.choose<Loss>("dpo_loss", {{"sigmoid", Loss::kSigmoid},
                                                                       {"ipo", Loss::kIpo},
                                                                       {"simpo", Loss::kSimpo}}),
                             .beta = options.number("beta"),
                             .label_smoothing = options.number("label_smoothing"),
                             .simpo_gamma = options.number("simpo_gamma"),
                             .sft_coef = options.number("sft_loss_coef")};
  }
  if (algorithm == "kto") {
    return PreferenceOptions{.loss = Loss::kKto,
                             .beta = options.number("beta"),
                             .desirable_weight = options.number("desirable_weight"),
                             .undesirable_weight = options.number("undesirable_weight")};
  }
  if (algorithm == "reward-model") {
    return PreferenceOptions{.loss = Loss::kBradleyTerry,
                             .center_coef = options.number("center_rewards_coef")};
  }
  return std::nullopt;
}

Tensor preference_loss(const Tensor& scores, const PreferenceTargets& targets,
                       const PreferenceOptions& options) {
  const Tensor each = loss_of_each(implied_rewards(scores, targets, options), targets, options);
  return each.sum() / targets.preferences -
         options.sft_coef * chosen(scores).sum() / targets.chosen_targets;
}

Metrics preference_metrics(const Tensor& scores, const PreferenceTargets& targets,
                           const PreferenceOptions& options) {
  Metrics metrics = {{"loss", preference_loss(scores, targets, options).item<double>()}};
  const auto add_mean = [&](const char* name, const Tensor& values) {
    metrics[name] = values.sum().item<double>() / targets.preferences;
  };
  const Tensor rewards = implied_rewards(scores, targets, options);
  if (options.loss == Loss::kKto) {
    const Tensor& is_chosen = targets.desirable;
    add_mean("desirable_ratio", is_chosen);
    add_mean("rewards/chosen", rewards.squeeze(1) * is_chosen);
    add_mean("rewards/rejected", rewards.squeeze(1) * (1 - is_chosen));
    add_mean("logps/chosen", scores.squeeze(1) * is_chosen);
    add_mean("logps/rejected", scores.squeeze(1) * (1 - is_chosen));
    return metrics;
  }
  add_mean("rewards/chosen", chosen(rewards));
  add_mean("rewards/rejected", rejected(rewards));
  add_mean("rewards/margins", chosen_minus_rejected(rewards));
  add_mean("rewards/accuracies", chosen_minus_rejected(rewards) > 0);
  if (options.loss != Loss::kBradleyTerry) {
    const Tensor logps = options.loss == Loss::kSimpo ? scores / targets.lengths : scores;
    add_mean("logps/chosen", chosen(logps));
    add_mean("logps/rejected", rejected(logps));
  }
  return metrics;
}

void PreferenceLoss::preview(const Tensor& values, int64_t first) const {
  const Tensor owners = replies_.owners().narrow(0, first, values.size(0));
  const Tensor sums = at::zeros_like(scores_);
  sums.view(-1).index_add_(0, owners, values.detach().cpu().to(at::kDouble));
  cp_.sum_on_host(sums);
  scores_.add_(sums);

  // A preference's loss depends on no other's scores, so those still missing do no harm.
  const at::AutoGradMode grad_mode(true);
  const Tensor leaf = scores_.detach().requires_grad_();
  preference_loss(leaf, targets_, options_).backward();
  first_ = first;
  d_values_ = upload(leaf.grad().view(-1).index_select(0, owners).to(at::kFloat), values.device());
}

Tensor PreferenceLoss::operator()(const Tensor& values, const Tensor& /*entropy*/,
                                  int64_t first) const {
  return (values * d_values_.narrow(0, first - first_, values.size(0))).sum();
}

}  // namespace inphase
