#include "checkpoint/stored_weight.h"

#include <set>

#include "core/error.h"

namespace inphase {
namespace {

using Encoding = StoredWeight::Encoding;

constexpr int64_t kFp4Block = 32;

std::string without_suffix(const std::string& name, std::string_view suffix) {
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : name;
}

const StoredTensor* find_scales(const TensorIndex& tensors, const std::string& name) {
  const std::string module = without_suffix(name, ".weight");
  const std::string packed = without_suffix(name, "_packed");
  const std::string blocks = without_suffix(name, "_blocks");
  for (const std::string& candidate :
       {name + "_scale_inv", module + ".scale", packed + "_scale", blocks + "_scales"}) {
    if (const auto found = tensors.find(candidate); found != tensors.end()) {
      return &found->second;
    }
  }
  return nullptr;
}

/// Infers the encoding, shape and block size from the weight's values and scales.
void describe_encoding(StoredWeight& weight, const std::vector<int64_t>& fp8_block) {
  const at::ScalarType type = weight.values.scalar_type();
  const std::vector<int64_t>& scale_shape = weight.scales.shape;
  if (type == at::kFloat8_e4m3fn) {
    weight.encoding = Encoding::kFp8;
    weight.block_rows = fp8_block.front();
    weight.block_columns = fp8_block.back();
  } else if (type == at::kInt) {
    weight.encoding = Encoding::kInt4;
    weight.name = without_suffix(weight.name, "_packed");
    weight.shape.back() *= 8;
    const int64_t groups = scale_shape.empty() ? 1 : std::max<int64_t>(scale_shape.back(), 1);
    weight.block_columns = std::max<int64_t>(weight.shape.back() / groups, 1);
  } else {
    weight.encoding = Encoding::kFp4;
    // MXFP4 files give a block's bytes a dimension of their own, and store exponents as bytes.
    if (weight.name.ends_with("_blocks") && weight.shape.size() == 4) {
      weight.name = without_suffix(weight.name, "_blocks");
      weight.shape = {weight.shape[0], weight.shape[1], weight.shape[2] * weight.shape[3]};
      if (weight.scales.scalar_type() == at::kByte) {
        weight.scales.dtype = "F8_E8M0";
      }
    }
    weight.shape.back() *= 2;
    weight.block_columns = kFp4Block;
  }

  std::vector<int64_t> expected = weight.shape;
  int64_t& rows = expected[expected.size() - 2];
  const bool blocks_stay_apart = expected.size() == 2 || rows % weight.block_rows == 0;
  rows = ceil_div(rows, weight.block_rows);
  expected.back() = ceil_div(expected.back(), weight.block_columns);
  require(scale_shape == expected && blocks_stay_apart, weight.scales.file.string(), ": ",
          weight.scales.name, " has the shape ", at::IntArrayRef(scale_shape), ", but blocks of ",
          weight.block_rows, "x", weight.block_columns, " over ", at::IntArrayRef(weight.shape),
          " call for ", at::IntArrayRef(expected));
  if (weight.scales.scalar_type() != at::kFloat8_e8m0fnu) {
    std::ignore = weight.scales.float_dtype();
  }
}

bool may_be_quantised(const StoredTensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return tensor.shape.size() >= 2 && tensor.bytes > 0 &&
         (type == at::kFloat8_e4m3fn || type == at::kChar || type == at::kByte || type == at::kInt);
}

}  // namespace

void StoredWeight::check_dtype(bool holds_ids) const {
  if (holds_ids) {
    require(values.scalar_type() == at::kLong || values.scalar_type() == at::kInt,
            values.file.string(), ": ", name, " has the dtype ", values.dtype,
            ", but must be I64 or I32");
  } else if (!is_quantised()) {
    std::ignore = values.float_dtype();
  }
}

Tensor StoredWeight::read(Range rows, int64_t row_count) const {
  Tensor stored = values.read_rows(rows, values.bytes / row_count);
  if (!is_quantised()) {
    return stored;
  }
  const Tensor factors =
      scales_of(at::arange(rows.begin, rows.end())).repeat_interleave(block_columns, 1);
  return ops::dequantise(stored.view(at::kByte).view({rows.size, -1}), encoding,
                         factors.narrow(1, 0, shape.back()));
}

Tensor StoredWeight::scales_of(const Tensor& rows) const {
  const Tensor by_block =
      scales.read_bytes().view(scales.scalar_type()).view({-1, scales.shape.back()});
  const Tensor own = by_block.index_select(0, at::div(rows, block_rows, "floor"));
  return encoding == Encoding::kInt4 ? own : own.to(at::kFloat);
}

void check_quantisation(const ConfigFields& quantisation) {
  const std::string method = quantisation.text("quant_method", "");
  if (method == "fp8") {
    if (quantisation.differs("fmt", "float8_e4m3fn")) {
      quantisation.expect("fmt", "e4m3");
    }
    quantisation.expect("activation_scheme", "dynamic");
    const std::vector<int64_t> block = quantisation.counts("weight_block_size");
    if (block.size() != 2 || std::ranges::min(block) == 0) {
      quantisation.reject("weight_block_size", "two sizes; only FP8 in blocks is supported");
    }
  } else if (method == "compressed-tensors") {
    quantisation.expect("format", "pack-quantized");
    const ConfigFields groups = quantisation.object("config_groups");
    for (const std::string& name : groups.keys()) {
      const ConfigFields weights = groups.object(name).object("weights");
      weights.expect("num_bits", 4);
      weights.expect("type", "int");
      weights.expect("symmetric", true);
      weights.expect("actorder", "weight");
    }
  } else if (method != "mxfp4" && !quantisation.keys().empty()) {
    quantisation.reject("quant_method",
                        "fp8, mxfp4 or compressed-tensors, for a quantised checkpoint");
  }
}

WeightIndex index_weights(const TensorIndex& tensors, const ConfigFields& quantisation) {
  std::vector<int64_t> fp8_block = quantisation.counts("weight_block_size");
  if (fp8_block.empty() || std::ranges::min(fp8_block) == 0) {
    fp8_block = {128, 128};
  }
  WeightIndex weights;
  std::set<std::string> companions;
  for (const auto& [name, tensor] : tensors) {
    StoredWeight weight = {.name = name, .shape = tensor.shape, .values = tensor};
    if (const StoredTensor* scales =
            may_be_quantised(tensor) ? find_scales(tensors, name) : nullptr) {
      weight.scales = *scales;
      describe_encoding(weight, fp8_block);
      companions.insert({scales->name, weight.name + "_shape"});
    }
    weights[weight.name] = weight;
  }
  std::erase_if(weights, [&](const auto& entry) { return companions.contains(entry.first); });
  return weights;
}

}  // namespace inphase
