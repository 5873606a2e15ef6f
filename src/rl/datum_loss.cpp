#include "rl/datum_loss.h"

#include <cmath>

#include "core/device.h"

namespace inphase {
namespace {

using DatumKind = DatumLossOptions::Kind;

Tensor summed_loss(const DatumLossOptions& options, const Tensor& logprobs,
                   const DatumTargets& targets, const Tensor& sequence_log_ratios) {
  const Tensor& advantages = targets.advantages;
  const Tensor log_ratio = options.kind == DatumKind::kGspo
                               ? sequence_log_ratios + (logprobs - logprobs.detach())
                               : logprobs - targets.logprobs;
  // Where there is no advantage, a ratio that overflows must not spoil the sum.
  const Tensor exponent = log_ratio.masked_fill(advantages == 0, 0);
  Tensor gain = logprobs;
  switch (options.kind) {
    case DatumKind::kCrossEntropy:
      break;
    case DatumKind::kImportanceSampling:
      gain = exponent.exp() * advantages;
      break;
    case DatumKind::kPpo:
    case DatumKind::kGspo:
      // Clipped before exp, since the gradient of a ratio that overflows is NaN even if unused.
      gain = advantages * at::where(advantages > 0, exponent.clamp_max(std::log(options.clip_high)),
                                    exponent.clamp_min(std::log(options.clip_low)))
                              .exp();
      break;
    case DatumKind::kCispo:
      gain = exponent.detach().exp().clamp(options.clip_low, options.clip_high) * advantages *
             logprobs;
      break;
    case DatumKind::kDro:
      gain = advantages * logprobs - options.beta / 2 * log_ratio.square();
      break;
  }
  return -(gain * targets.weights).sum();
}

}  // namespace

DatumLoss::DatumLoss(std::vector<Request> requests, DatumTargets targets, Sequences datums,
                     at::Device device)
    : requests_(std::move(requests)),
      on_host_(std::move(targets)),
      on_device_(on_host_.map([&](const Tensor& values) { return upload(values, device); })),
      datums_(std::move(datums)),
      logprobs_(at::zeros_like(on_device_.weights)),
      sequence_log_ratios_(at::zeros_like(logprobs_)) {}

bool DatumLoss::needs_preview() const {
  return std::ranges::any_of(
      requests_, [](const Request& request) { return request.options.kind == DatumKind::kGspo; });
}

Tensor DatumLoss::sequence_log_ratios(const Tensor& logprobs) const {
  const Tensor counts = on_host_.ratio_mask != 0;
  const Tensor sums = datums_.sum((logprobs - on_host_.logprobs).masked_fill(~counts, 0));
  return datums_.spread(sums / datums_.sum(counts.to(at::kDouble)).clamp_min(1));
}

void DatumLoss::preview(const Tensor& logprobs, int64_t first) const {
  logprobs_.narrow(0, first, logprobs.size(0)).copy_(logprobs);
  sequence_log_ratios_.copy_(sequence_log_ratios(logprobs_.cpu().to(at::kDouble)));
}

Tensor DatumLoss::operator()(const Tensor& logprobs, const Tensor& /*entropy*/,
                             int64_t first) const {
  logprobs_.narrow(0, first, logprobs.size(0)).copy_(logprobs.detach());
  Tensors sums;
  for (const Request& request : requests_) {
    if (const Range own = request.targets.meet({first, logprobs.size(0)}); own.size > 0) {
      const auto part = [&](const Tensor& all) { return all.narrow(0, own.begin, own.size); };
      sums.push_back(summed_loss(request.options, logprobs.narrow(0, own.begin - first, own.size),
                                 on_device_.map(part), part(sequence_log_ratios_)));
    }
  }
  return at::stack(sums).sum();
}

std::vector<double> DatumLoss::sums(const Tensor& logprobs) const {
  const Tensor wide = logprobs.to(at::kDouble);
  const Tensor of_sequences = sequence_log_ratios(wide);
  std::vector<double> sums;
  for (const Request& request : requests_) {
    const auto part = [&](const Tensor& all) {
      return all.narrow(0, request.targets.begin, request.targets.size);
    };
    sums.push_back(summed_loss(request.options, part(wide), on_host_.map(part), part(of_sequences))
                       .item<double>());
  }
  return sums;
}

}  // namespace inphase
