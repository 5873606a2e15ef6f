#include "ops/cpu/kernels/multiply.h"

namespace inphase::ops::cpu {
namespace {

// A tile of the result stays in registers, while a panel of b and a block of a stay in the cache.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kPanelColumns = kTileVectors * kLanes;
constexpr int64_t kBlockRows = 64 * kTileRows;
constexpr int64_t kBlockDepth = 512;

template <typename Element>
const Element* stored_row(const Matrix& matrix, int64_t row) {
  row += matrix.first_row;
  const int64_t place = matrix.row_index == nullptr ? row : matrix.row_index[row];
  return static_cast<const Element*>(matrix.data) + place * matrix.stride + matrix.first_column;
}

template <typename Element>
void pack_plain(const Matrix& matrix, int64_t rows, int64_t columns, View to) {
  for (int64_t row = 0; row < rows; ++row) {
    const auto* from = stored_row<Element>(matrix, row);
    for (int64_t column = 0; column < columns; column += kLanes) {
      store(to.at(row) + column, load(from + column, columns - column));
    }
  }
}

template <typename Element>
void pack_transposed(const Matrix& matrix, int64_t rows, int64_t columns, View to) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    // Columns past the end repeat the last one. No result that is kept depends on them.
    const Element* sources[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      sources[lane] = stored_row<Element>(matrix, least(column + lane, columns - 1));
    }
    for (int64_t row = 0; row < rows; row += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        square[lane] = load(sources[lane] + row, rows - row);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        store(to.at(row + lane) + column, square[lane]);
      }
    }
  }
}

/// Copies the matrix's first rows and columns as float32, each row padded to whole vectors.
View pack(const Matrix& matrix, int64_t rows, int64_t columns, Scratch& scratch) {
  const int64_t stride = parts_of(columns, kLanes) * kLanes;
  const View to = {scratch.floats((rows + kLanes) * stride), stride};
  if (matrix.transposed) {
    (matrix.bfloat16 ? pack_transposed<uint16_t> : pack_transposed<float>)(matrix, rows, columns,
                                                                           to);
  } else {
    (matrix.bfloat16 ? pack_plain<uint16_t> : pack_plain<float>)(matrix, rows, columns, to);
  }
  return to;
}

/// A GEMM whose b is one packed panel.
struct PanelGemm {
  View a;
  const float* panel;
  View out;
  View addend;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

template <int64_t kRows, int64_t kVectors>
void multiply_tile(const PanelGemm& product, int64_t first_row) {
  const View a = corner(product.a, first_row, 0);
  Vec sums[kRows][kVectors] = {};
  for (int64_t term = 0; term < product.depth; ++term) {
    const float* b = product.panel + term * kVectors * kLanes;
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) {
      const Vec factor = splat(a.at(row)[term]);
#pragma GCC unroll 4
      for (int64_t vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = multiply_add(factor, load(b + vector * kLanes), sums[row][vector]);
      }
    }
  }
  const View out = corner(product.out, first_row, 0);
  const View addend = corner(product.addend, first_row, 0);
  const int64_t columns = product.columns;
#pragma GCC unroll 8
  for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      const Columns at = {vector * kLanes,
                          vector + 1 < kVectors ? kLanes : columns - vector * kLanes};
      const Vec sum = sums[row][vector];
      at.write(out.at(row), addend.data == nullptr ? sum : sum + at.read(addend.at(row)));
    }
  }
}

/// Covers the rows from `row` on with the tallest tiles that fit.
template <int64_t kRows, int64_t kVectors>
void multiply_rows(const PanelGemm& product, int64_t row) {
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_tile<kRows, kVectors>(product, row);
  }
  if constexpr (kRows > 1) {
    multiply_rows<kRows - 1, kVectors>(product, row);
  }
}

template <int64_t kVectors = kTileVectors>
void multiply_panel(const PanelGemm& product) {
  if (product.columns > (kVectors - 1) * kLanes) {
    multiply_rows<kTileRows, kVectors>(product, 0);
  } else if constexpr (kVectors > 1) {
    multiply_panel<kVectors - 1>(product);
  }
}

/// A GEMM of at most kBlockRows rows and kBlockDepth terms.
void multiply_block(const Matmul& block) {
  thread_local Scratch packed_a;
  thread_local Scratch packed_b;
  const bool in_place = !block.a.transposed && !block.a.bfloat16 && block.a.row_index == nullptr;
  const View a = in_place ? View{const_cast<float*>(stored_row<float>(block.a, 0)), block.a.stride}
                          : pack(block.a, block.rows, block.depth, packed_a);
  for (int64_t column = 0; column < block.columns; column += kPanelColumns) {
    const int64_t columns = least(kPanelColumns, block.columns - column);
    const View panel = pack(corner(block.b, 0, column), block.depth, columns, packed_b);
    multiply_panel({a, panel.data, corner(block.out, 0, column), corner(block.addend, 0, column),
                    block.rows, columns, block.depth});
  }
}

/// The GEMM for a rectangle of the result, cut off at the result's edges.
Matmul part_of(const Matmul& whole, int64_t row, int64_t column, int64_t rows, int64_t columns) {
  return {.a = corner(whole.a, row, 0),
          .b = corner(whole.b, 0, column),
          .out = corner(whole.out, row, column),
          .addend = corner(whole.addend, row, column),
          .rows = least(rows, whole.rows - row),
          .columns = least(columns, whole.columns - column),
          .depth = whole.depth};
}

}  // namespace

void INPHASE_ISA::multiply(const Matmul& product) {
  for (int64_t row = 0; row < product.rows; row += kBlockRows) {
    Matmul block = part_of(product, row, 0, kBlockRows, product.columns);
    int64_t terms_left = product.depth;
    do {
      block.depth = least(kBlockDepth, terms_left);
      multiply_block(block);
      block.a = corner(block.a, 0, block.depth);
      block.b = corner(block.b, block.depth, 0);
      block.addend = block.out;
      terms_left -= block.depth;
    } while (terms_left > 0);
  }
}

template <Isa>
void Gemm::run(Tasks& tasks) const {
  const int64_t across = parts_of(product.columns, task_columns);
  for (int64_t task = 0; tasks.take(task);) {
    multiply(part_of(product, task / across * task_rows, task % across * task_columns, task_rows,
                     task_columns));
  }
}

template void Gemm::run<kIsa>(Tasks&) const;

}  // namespace inphase::ops::cpu
