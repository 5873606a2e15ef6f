#include "rl/trainee.h"

#include "train/side_losses.h"

namespace inphase {

Metrics Trainee::update(std::vector<Microbatch> microbatches, ops::Distribution distribution,
                        const TokenLoss& loss, const MetricSums& sums, double lr) {
  const SideLosses side_losses(model_, microbatches);
  const double recomputed =
      accumulate_gradients(model_, microbatches, distribution, loss, recompute_);
  const UpdateReport report = optimizer_.update(lr);
  if (report.applied) {
    side_losses.update_selection_biases();
  }

  Metrics metrics = sums.read(model_.mesh());
  metrics.merge(side_losses.report());
  metrics.try_emplace("train/loss", 0);
  metrics["train/grad_norm"] = report.grad_norm;
  metrics["train/skipped"] = report.applied ? 0 : 1;
  metrics["train/lr-pg_0"] = lr;
  metrics["perf/recomputed_blocks_ratio"] = recomputed;
  return metrics;
}

std::vector<Microbatch> without_replay(std::vector<Microbatch> microbatches) {
  for (Microbatch& microbatch : microbatches) {
    microbatch.batch.routing = {};
  }
  return microbatches;
}

}  // namespace inphase
