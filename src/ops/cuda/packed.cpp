#include "kernels/packed.h"

#include "kernels/skinny_gemm.h"
#include "ops/cuda/expert_views.h"
#include "ops/cuda/packed_views.h"
#include "ops/quantised_experts.h"
#include "ops/skinny_gemm.h"

namespace inphase::ops::cuda {
namespace {

// With more rows of x for a matrix, unpacking it for a GEMM on wide tiles is faster.
constexpr int64_t kMostStreamedRows = 64;

kernels::PackedWeight plain_weight(const Tensor& plain) {
  if (!plain.defined()) {
    return {};
  }
  return {
      .encoding = Encoding::kPlain, .codes = bytes_of(plain), .columns = narrow_int(plain.size(1))};
}

bool has_widening_gemm(const PackedMatrix& weight) {
  return kernels::use_hopper_kernels() && kernels::skinny_takes(weight_of(weight));
}

/// A small weight's unpacked copy stays in the L2 cache, and so pays off sooner.
bool suits_widening_gemm(const PackedMatrix& weight, int64_t rows) {
  const bool is_small = weight.packing.rows * weight.packing.columns < int64_t{1} << 23;
  return rows > kernels::kSkinnyRows && rows <= (is_small ? 256 : 512) && has_widening_gemm(weight);
}

}  // namespace

void unpack(const PackedMatrix& matrix, const Tensor& out) {
  kernels::unpack(weight_of(matrix), matrix.packing.rows, output(out), stream());
}

bool streams_codes(const PackedMatrix& weight, int64_t rows, Numerics numerics) {
  const Packing& packing = weight.packing;
  const int64_t piece = kernels::piece_columns(packing.encoding);
  return weight.codes.is_cuda() && weight.plain_rows.scalar_type() == at::kBFloat16 &&
         numerics == Numerics::kFast && rows <= kMostStreamedRows && packing.rows % 8 == 0 &&
         weight.rows() % 8 == 0 && packing.columns % piece == 0 &&
         packing.block_columns % piece == 0;
}

bool reads_codes(const Tensor& x, const PackedMatrix& weight, Numerics numerics) {
  return streams_codes(weight, /*rows=*/1, numerics) &&
         (x.size(0) <= kMostStreamedRows || suits_widening_gemm(weight, x.size(0)));
}

Tensor project(const Tensor& x, const PackedMatrix& weight, const Tensor& residual) {
  if (is_skinny(x, weight)) {
    return skinny_gemm(x, weight, {.residual = residual});
  }
  Tensor out = empty(x, {x.size(0), weight.rows()});
  const auto fill = [&](const kernels::PackedWeight& rows, int64_t first, int64_t count) {
    const kernels::ExpertLayer layer = {.copies = narrow_int(x.size(0)),
                                        .outputs = narrow_int(count)};
    kernels::packed_gemm(
        {.layer = layer,
         .x = {input(x)},
         .weight = rows,
         .addend = input(residual.defined() ? residual.narrow(1, first, count) : residual)},
        output(out.narrow(1, first, count)), stream());
  };
  if (suits_widening_gemm(weight, x.size(0))) {
    kernels::widening_gemm({input(x), weight_of(weight), input(residual), narrow_int(x.size(0)),
                            narrow_int(weight.packing.rows)},
                           output(out), stream());
  } else {
    fill(weight_of(weight), 0, weight.packing.rows);
  }
  if (weight.plain_rows.size(0) > 0) {
    fill(plain_weight(weight.plain_rows), weight.packing.rows, weight.plain_rows.size(0));
  }
  return out;
}

Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x, const PackedMatrix& weight,
                         const LowRank& adapter) {
  const kernels::ExpertLayer layer = layer_of(copies, weight.rows(), weight.packing.columns);
  Tensor out = empty(x.rows, {layer.copies, layer.outputs});
  kernels::packed_gemm(
      {layer, rows_of(copies, x), weight_of(weight), input(adapter.low), plain_weight(adapter.up)},
      output(out), stream());
  return out;
}

bool widens_by_expert(const TokenCopies& copies, const PackedMatrix& weight) {
  // Its blocks are slow to start, which a small expert repays only with more copies.
  const int64_t columns = weight.packing.columns;
  const bool is_small = weight.rows() / copies.experts() * columns < 1 << 22;
  const int64_t most_copies = !is_small ? 8 : columns < 1024 ? 48 : 32;
  return copies.count() > most_copies * copies.experts() && has_widening_gemm(weight);
}

Tensor widen_by_expert(const TokenCopies& copies, const CopyRows& x, const PackedMatrix& weight) {
  const kernels::ExpertLayer layer = layer_of(copies, weight.rows(), weight.packing.columns);
  const Tensor rows = x.by_token ? x.rows.index_select(0, copies.sources) : x.rows;
  Tensor out = empty(rows, {layer.copies, layer.outputs});
  kernels::widening_gemm({input(rows),
                          weight_of(weight),
                          {},
                          layer.copies,
                          layer.outputs,
                          layer.starts,
                          layer.experts},
                         output(out), stream());
  return out;
}

bool streams_factor(const TokenCopies& copies, const Tensor& factor, Numerics numerics) {
  return factor.is_cuda() && factor.scalar_type() == at::kBFloat16 && numerics == Numerics::kFast &&
         copies.count() / copies.experts() <= kMostStreamedRows &&
         factor.size(0) / copies.experts() % 8 == 0 && factor.size(1) % 8 == 0;
}

Tensor project_by_factor(const TokenCopies& copies, const CopyRows& x, const Tensor& factor,
                         const Tensor& addend) {
  const kernels::ExpertLayer layer = layer_of(copies, factor);
  Tensor out = empty(x.rows, {layer.copies, layer.outputs});
  kernels::packed_gemm({.layer = layer,
                        .x = rows_of(copies, x),
                        .weight = plain_weight(factor),
                        .addend = input(addend)},
                       output(out), stream());
  return out;
}

}  // namespace inphase::ops::cuda
