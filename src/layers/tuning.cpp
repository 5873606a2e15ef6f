#include "layers/tuning.h"

#include <map>

#include "core/error.h"

namespace inphase {

void Tuning::set_quantisation(const std::string& name, int64_t int4_group) {
  using Format = ops::Quantisation::Format;
  const std::map<std::string, Format> formats = {{"none", Format::kNone},
                                                 {"int4", Format::kInt4},
                                                 {"int4-experts", Format::kInt4},
                                                 {"fp8", Format::kFp8},
                                                 {"mxfp8", Format::kMxFp8}};
  require(formats.contains(name), "unknown quantization '", name,
          "'; use none, int4, int4-experts, fp8 or mxfp8");
  quantisation = {.format = formats.at(name)};
  quantise_only_experts = name == "int4-experts";
  if (quantisation.format == Format::kInt4) {
    require(int4_group > 0 && int4_group % 8 == 0,
            "--int4-group-size must be a positive multiple of 8, but is ", int4_group);
    quantisation.int4_group = int4_group;
  }
}

}  // namespace inphase
