#include "checkpoint/int4_export.h"

#include "ops/rounding.h"

namespace inphase {
namespace {

constexpr int64_t kLevelsPerWord = 8;

/// Rounds the masters to the run's dtype first, so that the levels match those of training.
ops::Int4Matrix quantise(const Tensor& masters, const Int4Training& training) {
  return {ops::round_weights(masters, training.dtype), training.tuning.quantisation.int4_group};
}

Tensor pack(const Tensor& levels) {
  const Tensors pairs = (levels + 8).to(at::kByte).unflatten(1, {-1, 2}).unbind(2);
  return (pairs[0] + pairs[1] * 16).contiguous().view(at::kInt);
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
       [=] { return pack(quantise(read(), training).levels); }},
      {make_header(module + ".weight_scale", {rows, groups}, training.dtype),
       [=] { return quantise(read(), training).scales; }},
      {make_header(module + ".weight_shape", {2}, at::kLong),
       [=] {
         return at::tensor({rows, columns});
       }},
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
