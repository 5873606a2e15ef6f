#include "train/divergence.h"

#include <cmath>
#include <iomanip>

#include "train/passes.h"

namespace inphase {
namespace {

constexpr int64_t kMostProbeSequences = 8;
constexpr int64_t kMostTargetsEach = 64;
constexpr int64_t kProbeTokens = 1024;  // no further sequence is added beyond these

// A uniform guess has a loss of ln(vocabulary). A rise by twice that, and by at least this many
// nats a token, on text that was just trained on, is far beyond the spikes that runs recover from.
constexpr double kLeastExcessiveRise = 20;
constexpr double kMostWeightGrowth = 1000;

// A model that has lost what it knew soon relearns how frequent each token is, so its loss may
// settle only a few nats above the first.
constexpr double kLeastSpike = 3;
constexpr int64_t kMostSpikeChecks = 5;

Example beginning_of(const Example& example) {
  Example start = {example.tokens, example.loss_mask};
  size_t end = 0;
  for (int64_t targets = 0; end < start.tokens.size() && targets < kMostTargetsEach; ++end) {
    targets += start.is_target(end) ? 1 : 0;
  }
  start.images = images_before(example.images, static_cast<int64_t>(end));
  end = std::max<size_t>(end, start.images.empty() ? 0 : start.images.back().end_token());
  start.tokens.resize(end);
  start.loss_mask.resize(std::min(end, start.loss_mask.size()));
  return start;
}

/// A probe: the beginnings of a few examples, spread evenly over the step. All ranks get the same.
std::vector<Example> choose_probe(const Mesh& mesh, const Held<Example>& examples, int64_t count) {
  Json own;
  int64_t own_tokens = 0;
  for (const auto& [place, example] : examples) {
    if (place % ceil_div(count, kMostProbeSequences) == 0 && own_tokens < kProbeTokens &&
        example.target_count() > 0) {
      const Example start = beginning_of(example);
      own.push_back(Json::array({place, start.tokens, start.loss_mask, start.images}));
      own_tokens += std::ssize(start.tokens);
    }
  }
  Held<Example> starts;
  for (const Json& message : mesh.replicas.share(own)) {
    for (const Json& entry : message) {
      Example& start = starts[entry[0].get<int64_t>()];
      entry[1].get_to(start.tokens);
      entry[2].get_to(start.loss_mask);
      entry[3].get_to(start.images);
    }
  }
  std::vector<Example> probe;
  int64_t tokens = 0;
  for (auto next = starts.begin(); next != starts.end() && tokens < kProbeTokens; ++next) {
    tokens += std::ssize(next->second.tokens);
    probe.push_back(std::move(next->second));
  }
  return probe;
}

}  // namespace

void DivergenceCheck::begin_step(const Held<Example>& examples, int64_t count) {
  next_probe_ = choose_probe(model_.mesh(), examples, count);
  if (first_largest_weight_ == 0) {
    first_largest_weight_ = std::max(1.0, largest_weight());
  }
  if (!first_loss_ && !next_probe_.empty()) {
    const double loss = loss_on(next_probe_);
    first_loss_ = std::isfinite(loss) ? loss : 0;
    first_probe_ = next_probe_;
  }
}

void DivergenceCheck::end_step() {
  if (!next_probe_.empty()) {
    probes_.push_front(std::exchange(next_probe_, {}));
    probes_.resize(std::min<size_t>(probes_.size(), 2));
  }
}

bool DivergenceCheck::is_high(double loss) const {
  return !(loss <= first_loss_.value_or(0) + kLeastSpike);
}

bool DivergenceCheck::is_excessive(double loss) const {
  const double rise = std::max(kLeastExcessiveRise, 2 * std::log(model_.config().vocab_size));
  return !(loss <= first_loss_.value_or(0) + rise);
}

std::optional<std::string> DivergenceCheck::find_fault() {
  const RankGroup& world = model_.mesh().world;
  if (world.any(!(largest_weight() <= kMostWeightGrowth * first_largest_weight_))) {
    return c10::str("the largest weight has grown more than ", kMostWeightGrowth, "-fold");
  }
  double loss = 0;
  const auto fails = [&](const std::vector<Example>& probe) {
    loss = loss_on(probe);
    return world.any(is_excessive(loss));
  };
  if (probes_.empty() || !std::ranges::all_of(probes_, fails)) {
    return find_lasting_spike();
  }
  return c10::str(std::setprecision(3), "the loss on tokens that it has just trained on rose from ",
                  first_loss_.value_or(0), " to ", loss);
}

/// A spike must show on the first probe and the latest ones: harder rows raise only the latter, and
/// forgetting only the former. RL is exempt, since exploration may raise both.
std::optional<std::string> DivergenceCheck::find_lasting_spike() {
  if (!supervised_ || probes_.empty()) {
    return std::nullopt;
  }
  const RankGroup& world = model_.mesh().world;
  const double loss = loss_on(first_probe_);
  bool is_spike = world.any(is_high(loss));
  if (is_spike) {
    const double newest = loss_on(probes_.front());
    is_spike = world.any(is_high((newest + loss_on(probes_.back())) / 2));
  }
  spike_checks_ = is_spike ? spike_checks_ + 1 : 0;
  if (spike_checks_ < kMostSpikeChecks) {
    return std::nullopt;
  }
  return c10::str(std::setprecision(3), "the loss on its first rows rose from ",
                  first_loss_.value_or(0), " to ", loss, ", and has stayed up for ", spike_checks_,
                  " steps");
}

double DivergenceCheck::loss_on(const std::vector<Example>& probe) const {
  const Traffic of_training = *model_.mesh().traffic;
  const Tensor logprobs = score(model_, pack(model_, probe, kProbeTokens), {temperature_}).logprobs;
  *model_.mesh().traffic = of_training;
  return -logprobs.mean(at::kDouble).item<double>();
}

/// The largest magnitude among the weights that this rank updates, or NaN if any is NaN.
double DivergenceCheck::largest_weight() const {
  Tensors extremes = {at::zeros({}, model_.options().dtype(at::kFloat))};
  for (const Parameter& parameter : model_.parameters()) {
    if (!parameter.is_frozen()) {
      const auto [least, greatest] = at::aminmax(parameter.owned().value);
      extremes.insert(extremes.end(), {least, greatest});
    }
  }
  return at::stack(extremes).abs().max().item<double>();
}

}  // namespace inphase
