#include "layers/context.h"

#include <numeric>

#include "layers/adapter_layout.h"

namespace inphase {

std::optional<size_t> LayerContext::add_adapter_site(const ParameterSpec& weight) const {
  if (!lora.sites) {
    return std::nullopt;
  }
  lora.sites->push_back(AdapterSite::of(weight, device()));
  return lora.sites->size() - 1;
}

Parameter& LayerContext::add_quantised(ParameterSpec spec) const {
  using Format = ops::Quantisation::Format;
  if (spec.of_experts || !tuning.quantise_only_experts) {
    spec.quantisation = tuning.quantisation;
  }
  spec.may_be_packed = true;
  ops::Quantisation& quantisation = spec.quantisation;
  const int64_t inputs = spec.shape.back();
  if (quantisation.format == Format::kInt4) {
    require(
        inputs % quantisation.int4_group == 0, "--int4-group-size ", quantisation.int4_group,
        " does not divide the ", inputs, " inputs that a rank has of ", spec.sections.front().name,
        inputs % 8 == 0 ? c10::str("; ", std::gcd(inputs, quantisation.int4_group), " does") : "");
  }
  if (quantisation.format == Format::kFp8) {
    quantisation.emulated = numerics == ops::Numerics::kExact || !spec.fits_fp8_cores() ||
                            !ops::has_fp8_cores(parameters.options());
  }
  return parameters.add(std::move(spec));
}

}  // namespace inphase
