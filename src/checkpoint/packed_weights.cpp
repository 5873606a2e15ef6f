#include "checkpoint/packed_weights.h"

#include <numeric>

#include "core/error.h"
#include "ops/rounding.h"

namespace inphase {
namespace {

using ops::Encoding;
using ops::Packing;

/// Rows of a parameter that come from one stored tensor.
struct StoredRun {
  const Section* section;
  const StoredWeight* weight;
  Box in_section;
  int64_t first_in_file;
  int64_t first_in_parameter;
  int64_t rows_in_file;
};

std::vector<StoredRun> stored_runs(const ModelFolder& folder, Parameter& parameter) {
  std::vector<StoredRun> runs;
  for (size_t index = 0; index < parameter.spec().sections.size(); ++index) {
    const SectionRef ref = {&parameter, index};
    const std::vector<StoredPart> parts = folder.parts_of(ref.section());
    for (const auto& [in_whole, in_own] : ref.shards_among({0, parameter.spec().shape.front()})) {
      for (const auto& [weight, rows] : parts) {
        if (const Range common = rows.meet(in_whole.rows); common.size > 0) {
          runs.push_back({&ref.section(),
                          weight,
                          {common, in_whole.columns},
                          common.begin - rows.begin,
                          in_own.rows.begin + common.begin - in_whole.rows.begin,
                          rows.size});
        }
      }
    }
  }
  return runs;
}

at::ScalarType scale_dtype_of(const StoredWeight& weight) {
  if (weight.encoding == Encoding::kFp8) {
    return at::kFloat;
  }
  const at::ScalarType stored = weight.scales.scalar_type();
  return stored == at::kFloat8_e8m0fnu ? at::kBFloat16 : stored;
}

/// Where fusing or sharding cuts through the files' blocks, the packed ones are smaller.
Packing packing_in_files(const std::vector<StoredRun>& runs) {
  const StoredWeight& first = *runs.front().weight;
  if (!first.is_quantised()) {
    return {};
  }
  Packing packing = {first.encoding,       0, runs.front().in_section.columns.size, 0, 0,
                     scale_dtype_of(first)};
  for (const StoredRun& run : runs) {
    const StoredWeight& weight = *run.weight;
    if (!weight.is_quantised()) {
      continue;
    }
    if (run.first_in_parameter != packing.rows || weight.encoding != packing.encoding ||
        scale_dtype_of(weight) != packing.scale_dtype) {
      return {};
    }
    packing.rows += run.in_section.rows.size;
    for (const int64_t edge : {weight.block_rows, run.first_in_file, run.first_in_parameter}) {
      packing.block_rows = std::gcd(packing.block_rows, edge);
    }
    for (const int64_t edge : {weight.block_columns, run.in_section.columns.begin}) {
      packing.block_columns = std::gcd(packing.block_columns, edge);
    }
  }
  return packing;
}

Packing packing_of_run(const Parameter& parameter) {
  const ParameterSpec& spec = parameter.spec();
  const ops::Quantisation& quantisation = spec.quantisation;
  if (quantisation.format == ops::Quantisation::Format::kInt4) {
    return {Encoding::kInt4,         spec.shape[0],          spec.shape[1], 1,
            quantisation.int4_group, parameter.model_dtype()};
  }
  if (quantisation.format == ops::Quantisation::Format::kFp8) {
    return {Encoding::kFp8, spec.shape[0],  spec.shape[1],
            ops::kFp8Block, ops::kFp8Block, at::kFloat};
  }
  return {};
}

/// What a published model with this config most likely has in its files.
Packing packing_in_config(const ModelConfig& config, const ParameterSpec& spec) {
  const ConfigFields& fields = config.quantisation;
  const std::string method = fields.text("quant_method", "");
  const auto in_nibbles = [&](Encoding encoding, int64_t group) {
    return Packing{encoding, spec.shape[0], spec.shape[1], 1, group, at::kBFloat16};
  };
  if (spec.of_experts &&
      (method == "mxfp4" || (method == "fp8" && config.text.text("expert_dtype", "") == "fp4"))) {
    return in_nibbles(Encoding::kFp4, ops::kMxBlock);
  }
  if (method == "fp8") {
    const std::vector<int64_t> block = fields.counts("weight_block_size");
    return {Encoding::kFp8, spec.shape[0], spec.shape[1], block.front(), block.back(), at::kFloat};
  }
  if (method == "compressed-tensors") {
    const ConfigFields groups = fields.object("config_groups");
    for (const std::string& name : groups.keys()) {
      return in_nibbles(Encoding::kInt4,
                        groups.object(name).object("weights").size("group_size", spec.shape[1]));
    }
  }
  return {};
}

bool has_kernels(const Packing& packing, const Parameter& parameter) {
  const bool runs_kernels =
      parameter.options().device().is_cuda() && parameter.model_dtype() == at::kBFloat16;
  const bool scales_fit =
      packing.encoding == Encoding::kFp8 || packing.scale_dtype == at::kBFloat16;
  return packing.columns % 8 == 0 && packing.block_columns % 8 == 0 &&
         (scales_fit || !runs_kernels);
}

/// Refuses what would be a NaN or an infinity once it is widened.
void require_finite_values(const StoredWeight& weight, const Tensor& codes, const Tensor& scales) {
  const std::string file = weight.values.file.string();
  const bool is_fp8 = weight.encoding == Encoding::kFp8;
  const Tensor greatest_code =
      is_fp8 ? (codes & 0x7f).amax().view(at::kFloat8_e4m3fn).to(at::kFloat) : at::scalar_tensor(8);
  require_finite((scales.to(at::kFloat) * greatest_code.item<float>()), file, weight.name);
}

}  // namespace

void choose_packings(const ModelFolder& folder, const LoadOptions& options, Model& model) {
  const Mesh& mesh = model.mesh();
  const bool is_frozen = !options.trainable || model.lora().rank > 0 || model.lora().by_row;
  // FSDP's gathers and the sampler's resharding move plain rows.
  if (!is_frozen || options.tuning.widens || mesh.layout.fsdp || mesh.sampler) {
    return;
  }
  // Published models with experts have INT4 in those alone.
  const bool only_experts =
      model.routing().experts > 0 &&
      folder.config().quantisation.text("quant_method", "") == "compressed-tensors";
  for (Parameter& parameter : model.parameters()) {
    const ParameterSpec& spec = parameter.spec();
    Packing packing;
    if (!spec.may_be_packed || spec.fixed) {
      continue;
    }
    if (spec.quantisation.format != ops::Quantisation::Format::kNone) {
      packing = packing_of_run(parameter);
    } else if (!folder.weights().empty()) {
      packing = packing_in_files(stored_runs(folder, parameter));
    } else if (options.assumes_files && (spec.of_experts || !only_experts)) {
      packing = packing_in_config(folder.config(), spec);
    }
    if (packing.encoding != Encoding::kPlain && has_kernels(packing, parameter)) {
      parameter.pack_as(packing);
    }
  }
}

void load_codes(const ModelFolder& folder, Parameter& parameter) {
  ops::PackedMatrix& packed = parameter.packed();
  const Packing& packing = packed.packing;
  const int64_t per_byte = ops::codes_per_byte(packing.encoding);
  for (const StoredRun& run : stored_runs(folder, parameter)) {
    const StoredWeight& weight = *run.weight;
    const auto [rows, columns] = run.in_section;
    if (!weight.is_quantised()) {
      ops::MasterWeights{
          packed.plain_rows.narrow(0, run.first_in_parameter - packing.rows, rows.size)}
          .write(folder.stored_weights()(*run.section, run.in_section));
      continue;
    }
    const Tensor codes =
        weight.values
            .read_rows({run.first_in_file, rows.size}, weight.values.bytes / run.rows_in_file)
            .view(at::kByte)
            .view({rows.size, -1})
            .narrow(1, columns.begin / per_byte, columns.size / per_byte);
    const Tensor blocks = at::div(at::arange(columns.begin, columns.end(), packing.block_columns),
                                  weight.block_columns, "floor");
    const Tensor scales =
        weight
            .scales_of(
                at::arange(run.first_in_file, run.first_in_file + rows.size, packing.block_rows))
            .index_select(1, blocks);
    require_finite_values(weight, codes, scales);
    Box{{run.first_in_parameter, rows.size}, {0, codes.size(1)}}.of(packed.codes).copy_(codes);
    Box{{run.first_in_parameter / packing.block_rows, scales.size(0)}, {0, scales.size(1)}}
        .of(packed.scales)
        .copy_(scales);
  }
  packed.inspect_scales();
}

bool is_stored_quantised(const ModelFolder& folder, Parameter& parameter) {
  return std::ranges::any_of(stored_runs(folder, parameter), &StoredWeight::is_quantised,
                             &StoredRun::weight);
}

}  // namespace inphase
