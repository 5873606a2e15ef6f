#include "rl/preference_batch.h"

#include "rl/deal.h"
#include "rl/stopwatch.h"
#include "rl/supervised_update.h"

namespace inphase {
namespace {

bool is_kto(const PreferenceOptions& options) {
  return options.loss == PreferenceOptions::Loss::kKto;
}

/// The number of tokens before the first target.
int64_t prompt_length(const Row& row) {
  return std::find(row.loss_mask.begin() + 1, row.loss_mask.end(), 1) - row.loss_mask.begin();
}

void require_replies(const Preference& preference, int64_t count) {
  require(std::ssize(preference.replies) == count, "a preference has ", preference.replies.size(),
          " replies, but needs ", count);
  for (const Row& row : preference.replies) {
    require(!row.tokens.empty() && row.loss_mask.size() == row.tokens.size() &&
                prompt_length(row) < std::ssize(row.tokens),
            "a preference's reply needs a loss mask with a target");
  }
}

/// One row's prompt with another's reply, cut where it would outgrow the model's positions.
Row with_reply_of(Row row, const Row& other, int64_t max_positions) {
  const int64_t kept = prompt_length(row);
  const int64_t begin = prompt_length(other);
  const int64_t taken =
      std::min(std::ssize(other.tokens) - begin, std::max<int64_t>(max_positions - kept, 1));
  row.tokens.resize(kept + taken);
  row.loss_mask.resize(kept + taken);
  std::copy_n(other.tokens.begin() + begin, taken, row.tokens.begin() + kept);
  std::copy_n(other.loss_mask.begin() + begin, taken, row.loss_mask.begin() + kept);
  return row;
}

/// The trained replies. A pair stays in one microbatch, and computes its common beginning once.
std::vector<Example> trained_examples(const Preference& preference,
                                      const PreferenceOptions& options) {
  if (is_kto(options)) {
    return as_examples({preference.replies.front()});
  }
  std::vector<Example> pair = as_examples(preference.replies);
  if (options.loss == PreferenceOptions::Loss::kBradleyTerry) {
    std::ranges::transform(preference.replies, pair.begin(), scored_at_end);
  }
  const Tokens& first = pair[0].tokens;
  const int64_t common = std::ranges::mismatch(first, pair[1].tokens).in1 - first.begin();
  // Each reply keeps an input of its own, and the last target is no input.
  const int64_t shared = std::min({common, pair[0].last_target() - 1, pair[1].last_target() - 1});
  pair[0].shared_tokens = pair[1].shared_tokens = shared;
  pair[1].joins_previous = true;
  return pair;
}

}  // namespace

Example scored_at_end(const Row& row) {
  Example example = as_examples({row}).front();
  example.tokens.push_back(0);
  example.loss_mask.assign(example.tokens.size(), 0);
  example.loss_mask.back() = 1;
  return example;
}

std::vector<int64_t> PreferenceBatch::places_to_read(const Mesh& mesh,
                                                     const PreferenceOptions& options,
                                                     int64_t count) {
  const Range own = share_of_replica(mesh, mesh.replicas.rank(), count);
  std::vector<int64_t> places;
  // KTO also gives each prompt the reply of the row before it.
  for (int64_t place = own.begin - (is_kto(options) ? 1 : 0); place < own.end(); ++place) {
    places.push_back((place + count) % count);
  }
  return places;
}

PreferenceBatch::PreferenceBatch(Trainer& trainer, const PreferenceOptions& options,
                                 std::vector<Preference> read, int64_t count)
    : trainer_(trainer), options_(options), count_(count) {
  const Mesh& mesh = trainer.mesh();
  Held<Preference> held;
  std::vector<int64_t> rows(count);
  mesh.together([&] {
    const std::vector<int64_t> places = places_to_read(mesh, options, count);
    require(read.size() == places.size(), "got ", read.size(), " rows for ", places.size(),
            " places");
    for (const Preference& preference : read) {
      require_replies(preference, options.replies());
    }
    for (size_t index = is_kto(options) ? 1 : 0; index < read.size(); ++index) {
      Preference& own = held[places[index]] = read[index];
      if (is_kto(options)) {
        own.replies.push_back(with_reply_of(own.replies.front(), read[index - 1].replies.front(),
                                            trainer.model().config().max_positions));
      }
      const std::vector<Example> examples = trained_examples(own, options);
      rows[places[index]] = c10::sum_integers(trainer.added_rows(examples));
      if (own.desirable && options.loss != PreferenceOptions::Loss::kBradleyTerry) {
        favoured_[places[index]] = examples.front();
      }
    }
  });
  mesh.replicas.fill_in(rows);
  const Deal deal(mesh, rows, std::vector<int64_t>(count));

  std::vector<Example> trained;
  std::vector<Row> mismatched;
  std::vector<double> desirable;
  std::vector<double> margins;
  std::vector<int64_t> tokens;
  const auto owners = [&](int64_t place) { return deal.owners(place); };
  for (auto& [place, own] : deliver(mesh.replicas, std::move(held), owners)) {
    for (Example& example : trained_examples(own, options)) {
      tokens.push_back(std::ssize(example.tokens));
      trained.push_back(std::move(example));
    }
    if (is_kto(options)) {
      mismatched.push_back(std::move(own.replies.back()));
    }
    desirable.push_back(own.desirable ? 1 : 0);
    margins.push_back(own.margin);
  }
  trained_ = pack(std::move(trained));
  if (is_kto(options)) {
    mismatched_ = pack(as_examples(mismatched));
  }
  const Sequences& replies = trained_.replies;
  const Tensor lengths = at::tensor(at::ArrayRef(replies.lengths()))
                             .to(at::kDouble)
                             .view({std::ssize(margins), options.replies()});
  targets_ = {.lengths = lengths,
              .reference = at::zeros_like(lengths),
              .desirable = at::tensor(at::ArrayRef(desirable)),
              .margins = at::tensor(at::ArrayRef(margins)),
              .preferences = static_cast<double>(count),
              .chosen_targets = replies.total(lengths.select(1, 0))};
  tokens_ = replies.total(at::tensor(at::ArrayRef(tokens)));
}

PreferenceBatch::Packed PreferenceBatch::pack(std::vector<Example> examples) {
  std::vector<int64_t> lengths(examples.size());
  std::ranges::transform(examples, lengths.begin(), &Example::target_count);
  return {trainer_.pack_own(std::move(examples)), Sequences(lengths, trainer_.mesh().dp)};
}

Tensor PreferenceBatch::Packed::score(const Model& model) const {
  return replies.sum(inphase::score(model, microbatches, {}).logprobs.cpu().to(at::kDouble));
}

Tensor PreferenceBatch::score(const Model& model) const {
  const Tensor own = trained_.score(model).view_as(targets_.lengths);
  return is_kto(options_) ? at::cat({own, mismatched_.score(model).unsqueeze(1)}, 1) : own;
}

PreferenceTargets PreferenceBatch::with_reference(const std::optional<Tensor>& reference) const {
  PreferenceTargets targets = targets_;
  if (!options_.has_reference()) {
    return targets;
  }
  if (!reference || reference->sizes() != at::IntArrayRef{targets.lengths.size(0), 2}) {
    refuse("this loss needs the reference's scores for the same batch");
  }
  targets.reference = reference->narrow(1, 0, options_.replies());
  if (is_kto(options_)) {
    const Tensor log_ratios = mismatched_.score(trainer_.model()) - reference->select(1, 1);
    targets.kl = std::max(mismatched_.replies.total(log_ratios) / targets.preferences, 0.0);
  }
  return targets;
}

Metrics PreferenceBatch::summarise(const Tensor& scores, const PreferenceTargets& targets) const {
  const Mesh& mesh = trainer_.mesh();
  const bool reports = mesh.pp.is_last() && mesh.tp.is_first() && mesh.cp.is_first();
  Metrics metrics =
      sum_over(mesh.world, reports ? preference_metrics(scores, targets, options_) : Metrics());
  if (!is_kto(options_)) {
    return metrics;
  }
  // So far these are means over all rows, in which those of the other kind count as 0.
  const double desirable = std::round(metrics.at("desirable_ratio") * targets.preferences);
  for (const auto& [kind, rows] :
       {std::pair("chosen", desirable), std::pair("rejected", targets.preferences - desirable)}) {
    for (const std::string& name : {c10::str("rewards/", kind), c10::str("logps/", kind)}) {
      if (rows > 0) {
        metrics[name] *= targets.preferences / rows;
      } else {
        metrics.erase(name);
      }
    }
  }
  metrics["kl"] = targets.kl;
  return metrics;
}

Metrics PreferenceBatch::evaluate(const std::optional<Tensor>& reference) const {
  const PreferenceTargets targets = with_reference(reference);
  return summarise(trained_.score(trainer_.model()).view_as(targets.lengths), targets);
}

Metrics PreferenceBatch::update(const std::optional<Tensor>& reference, double lr) {
  Stopwatch watch(trainer_.model().device());
  const PreferenceTargets targets = with_reference(reference);
  const PreferenceLoss loss(targets, options_, trained_.replies, trainer_.mesh().cp);
  Metrics metrics = update_once(trainer_, trained_.microbatches, loss, {}, lr);
  for (const auto& [name, value] : summarise(loss.scores(), targets)) {
    metrics["train/" + name] = value;
  }
  const double seconds = watch.lap();
  metrics["perf/actor_train_time"] = seconds;
  metrics["perf/actor_train_tok_per_s"] = tokens_ / seconds;
  return metrics;
}

}  // namespace inphase
