#include "checkpoint/int4_export.h"

#include <set>

#include "ops/rounding.h"

namespace inphase {
namespace {

constexpr int64_t kLevelsPerWord = 8;

/// Rounds the masters to the run's dtype first, so that the levels match those of training.
ops::Int4Matrix quantise(const Tensor& masters, const Int4Training& training) {
  return {ops::round_weights(masters, training.dtype), training.tuning.quantisation.int4_group};
}

}  // namespace

std::vector<PendingTensor> int4_tensors(const std::string& module, const Box& box,
                                        const std::function<Tensor()>& read,
                                        const Int4Training& training) {
  const int64_t rows = box.rows.size;
  const int64_t columns = box.columns.size;
  const int64_t groups = columns / training.tuning.quantisation.int4_group;
  return {
      {make_header(module + ".weight_packed", {rows, columns / kLevelsPerWord}, at::kInt),
       [=] { return ops::pack_levels(quantise(read(), training).levels).view(at::kInt); }},
      {make_header(module + ".weight_scale", {rows, groups}, training.dtype),
       [=] { return quantise(read(), training).scales; }},
      {make_header(module + ".weight_shape", {2}, at::kLong),
       [=] {
         return at::tensor({rows, columns});
       }},
  };
}

WeightSource rounded_to_int4(WeightSource weights, const ModelFolder& source,
                             const Int4Training& training) {
  const auto model = source.declare({.tuning = training.tuning});
  std::set<std::string> rounded;
  for (const SectionRef& ref : sections_of(model->parameters())) {
    if (ref.parameter->spec().quantisation.format == ops::Quantisation::Format::kInt4) {
      rounded.insert(ref.section().name);
    }
  }
  return [weights = std::move(weights), rounded, training](const Section& section, const Box& box) {
    if (!rounded.contains(section.name)) {
      return weights(section, box);
    }
    const Box rows = {box.rows, Box::all_of(section.shape).columns};
    return box.within(rows).of(quantise(weights(section, rows), training).values());
  };
}

Json int4_config(const std::vector<std::string>& plain, const Int4Training& training) {
  const Json weights = {{"type", "int"},
                        {"num_bits", 4},
                        {"symmetric", true},
                        {"strategy", "group"},
                        {"group_size", training.tuning.quantisation.int4_group}};
  const Json group = {{"targets", Json::array({"Linear"})}, {"weights", weights}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "pack-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", plain}};
}

}  // namespace inphase
