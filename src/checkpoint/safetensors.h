#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/files.h"
#include "parallel/split.h"

namespace inphase {

/// A tensor as a safetensors header describes it.
struct TensorHeader {
  std::string name;
  std::string dtype;  // the format's own name, such as "BF16"
  std::vector<int64_t> shape;
  int64_t bytes = 0;
};

TensorHeader make_header(std::string name, std::vector<int64_t> shape, at::ScalarType dtype);

/// A tensor in a file. Nothing is read until it is asked for.
struct StoredTensor : TensorHeader {
  Path file;
  int64_t offset = 0;

  /// Undefined for a dtype that is only ever copied.
  at::ScalarType scalar_type() const;

  /// Refuses any dtype but the floating-point ones of 16 bits or more.
  at::ScalarType float_dtype() const;
  Tensor read() const;
  Tensor read(const Box& box) const;
  Tensor read_bytes() const;

  /// Reads rows of `row_bytes` bytes each, in any dtype that has a scalar type.
  Tensor read_rows(Range rows, int64_t row_bytes) const;
};

/// Refuses weights with a NaN or an infinity. `source` says where they are from.
void require_finite(const Tensor& values, const std::string& source, const std::string& name);

using TensorIndex = std::map<std::string, StoredTensor>;

/// Reads a file's header, and checks that it describes the file.
TensorIndex read_safetensors(const Path& file);

/// A tensor to write. Its contents are produced lazily, so only one is on the host at a time.
struct PendingTensor {
  TensorHeader header;
  std::function<Tensor()> contents;
  std::vector<std::function<Tensor()>> later_rows;  // of a tensor that is produced in slabs
};

/// Returns the file's checksum.
std::string write_safetensors(const Path& file, std::vector<PendingTensor> tensors);

}  // namespace inphase
