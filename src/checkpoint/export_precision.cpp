#include "checkpoint/export_precision.h"

#include "checkpoint/export_plan.h"

namespace inphase {
namespace {

// Rounding may cost a tenth of training's effect on log-probabilities, and this limit is half of
// that, for margin. It is measured on the weights, which needs no forward pass and is conservative:
// a trained change moves the outputs at least as much as noise of the same size.
constexpr double kMostRoundingPerChange = 0.05;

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
  for (const SectionRef& ref : sections_of(model->parameters())) {
    const Section& section = ref.section();
    const ParameterSpec& spec = ref.parameter->spec();
    const at::ScalarType dtype = plain_dtype(*source.parts_of(section).front().weight);
    if (spec.id_limit > 0 || at::elementSize(dtype) >= sizeof(float) ||
        spec.quantisation.format == ops::Quantisation::Format::kInt4) {
      continue;
    }
    const Box whole = Box::all_of(section.shape);
    const Tensor before = stored(section, whole).to(at::kFloat);
    const Tensor after = weights(section, whole).to(at::kCPU, at::kFloat);
    if (after.equal(before)) {
      continue;
    }
    changed.insert(section.name);
    const double size = std::max(sum_of_squares(before), sum_of_squares(after));
    rounding += sum_of_squares(after - ops::round_weights(after, dtype)) / size;
    // Skip vectors: a bias that starts at zero has a huge relative change, however unimportant.
    change += spec.is_matrix() ? sum_of_squares(after - before) / size : 0;
  }
  const bool is_harmless = rounding <= kMostRoundingPerChange * kMostRoundingPerChange * change;
  return is_harmless ? std::set<std::string>() : changed;
}

}  // namespace inphase
