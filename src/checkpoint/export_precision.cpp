#include "checkpoint/export_precision.h"

#include "checkpoint/export_plan.h"

namespace inphase {
namespace {

// Rounding may cost a tenth of training's effect on log-probabilities, and this limit is half of
// that, for margin. It is measured on the weights, which needs no forward pass and is conservative:
// a trained change moves the outputs at least as much as noise of the same size.
constexpr double kMostRoundingPerChange = 0.05;
// With experts, rounding also flips near-ties in the routers. The number of flips is proportional
// to the rounding and their effects add in quadrature, so the cost grows with its square root.
constexpr double kMostRoundingWithExperts = kMostRoundingPerChange * kMostRoundingPerChange;

/// Row by row, since the CPU's float32 norm loses digits on a large tensor.
double sum_of_squares(const Tensor& values) {
  return at::linalg_vector_norm(values, 2, -1).to(at::kDouble).square().sum().item<double>();
}

}  // namespace

std::set<std::string> sections_needing_float32(const ModelFolder& source,
                                               const WeightSource& weights,
                                               const ExportOptions& options) {
  if (!options.keeps_small_changes || !options.dtype.empty() || source.weights().empty()) {
    return {};
  }
  const auto model = declare_exported(source, options);
  const WeightSource stored = source.stored_weights();
  std::set<std::string> changed;
  // Each tensor's sums of squares are relative to its own magnitude, because a norm's scales are
  // far larger than a matrix's entries without mattering more.
  double change = 0;
  double rounding = 0;
  bool has_experts = false;
  for (const SectionRef& ref : sections_of(model->parameters())) {
    const Section& section = ref.section();
    const ParameterSpec& spec = ref.parameter->spec();
    has_experts |= spec.of_experts;
    if (source.lacks(section)) {
      continue;
    }
    const at::ScalarType dtype = plain_dtype(*source.parts_of(section).front().weight);
    if (spec.id_limit > 0 || at::elementSize(dtype) >= sizeof(float) ||
        spec.quantisation.format == ops::Quantisation::Format::kInt4) {
      continue;
    }
    double squares_before = 0;
    double squares_after = 0;
    double squares_of_rounding = 0;
    double squares_of_change = 0;
    for (const Box& slab : section.slabs()) {
      const Tensor before = stored(section, slab).to(at::kFloat);
      const Tensor after = weights(section, slab).to(at::kCPU, at::kFloat);
      squares_before += sum_of_squares(before);
      squares_after += sum_of_squares(after);
      if (!after.equal(before)) {
        changed.insert(section.name);
        squares_of_rounding += sum_of_squares(after - ops::round_weights(after, dtype));
        const Tensor start = options.start ? options.start(section, slab) : before;
        squares_of_change += sum_of_squares(after - start);
      }
    }
    if (changed.contains(section.name)) {
      const double size = std::max(squares_before, squares_after);
      rounding += squares_of_rounding / size;
      // Skip vectors: a bias that starts at zero has a huge relative change, however unimportant.
      change += spec.is_matrix() ? squares_of_change / size : 0;
    }
  }
  const double limit = has_experts ? kMostRoundingWithExperts : kMostRoundingPerChange;
  const bool is_harmless = rounding <= limit * limit * change;
  return is_harmless ? std::set<std::string>() : changed;
}

}  // namespace inphase
