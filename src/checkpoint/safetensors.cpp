#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/checksums.h"

namespace inphase {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = uint64_t{100} << 20;
constexpr double kMaxElements = 1e15;

// Tensors of other types are only ever copied.
constexpr auto kTypes = std::to_array<std::pair<std::string_view, at::ScalarType>>({
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I8", at::kChar},
    {"U8", at::kByte},
});

bool is_list_of_sizes(const Json& value) {
  return value.is_array() && std::all_of(value.begin(), value.end(), [](const Json& item) {
           return item.is_number_unsigned() && item.get<int64_t>() >= 0;
         });
}

/// Bounds the sizes even where a size of 0 or an unknown dtype defeats the check of the bytes.
bool can_be_counted(const std::vector<int64_t>& shape) {
  double elements = 1;
  for (const int64_t size : shape) {
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  return elements <= kMaxElements;
}

bool bytes_match_shape(const TensorHeader& header) {
  if (!can_be_counted(header.shape)) {
    return false;
  }
  for (const auto& [name, dtype] : kTypes) {
    if (name == header.dtype) {
      auto bytes = static_cast<double>(at::elementSize(dtype));
      for (const int64_t size : header.shape) {
        bytes *= static_cast<double>(size);
      }
      return bytes == static_cast<double>(header.bytes);
    }
  }
  return true;
}

StoredTensor parse_entry(const std::string& name, const Json& entry, const Path& file,
                         int64_t data_begin, int64_t file_bytes) {
  const bool well_formed = entry.is_object() && entry.value("dtype", Json()).is_string() &&
                           is_list_of_sizes(entry.value("shape", Json())) &&
                           is_list_of_sizes(entry.value("data_offsets", Json())) &&
                           entry["data_offsets"].size() == 2;
  require(well_formed, file.string(), " is corrupt: the header entry of ", name, " is malformed");
  const auto begin = entry["data_offsets"][0].get<int64_t>();
  const auto end = entry["data_offsets"][1].get<int64_t>();
  require(end <= file_bytes - data_begin, file.string(), " is cut short: ", name,
          " reaches past its ", file_bytes, " bytes; download or copy it again");
  const TensorHeader header = {name, entry["dtype"].get<std::string>(),
                               entry["shape"].get<std::vector<int64_t>>(), end - begin};
  require(begin <= end && bytes_match_shape(header), file.string(), " is corrupt: ", name, " has ",
          header.bytes, " bytes, which does not fit ", header.dtype, " ",
          at::IntArrayRef(header.shape));
  return {header, file, data_begin + begin};
}

void check_disjoint(const TensorIndex& index) {
  std::multimap<int64_t, const StoredTensor*> by_offset;
  for (const auto& [name, tensor] : index) {
    if (tensor.bytes > 0) {
      by_offset.emplace(tensor.offset, &tensor);
    }
  }
  const StoredTensor* previous = nullptr;
  for (const auto& [offset, tensor] : by_offset) {
    if (previous != nullptr && previous->offset + previous->bytes > offset) {
      refuse(tensor->file.string(), " is corrupt: ", previous->name, " and ", tensor->name,
             " overlap");
    }
    previous = tensor;
  }
}

int64_t element_bytes(const TensorHeader& header) {
  return header.bytes / std::max<int64_t>(c10::multiply_integers(header.shape), 1);
}

}  // namespace

TensorHeader make_header(std::string name, std::vector<int64_t> shape, at::ScalarType dtype) {
  const auto* type = std::ranges::find(kTypes, dtype, [](const auto& t) { return t.second; });
  TORCH_CHECK(type != kTypes.end(), dtype, " cannot be stored");
  const int64_t bytes =
      c10::multiply_integers(shape) * static_cast<int64_t>(at::elementSize(dtype));
  return {std::move(name), std::string(type->first), std::move(shape), bytes};
}

at::ScalarType StoredTensor::scalar_type() const {
  const auto* type = std::ranges::find(kTypes, dtype, [](const auto& t) { return t.first; });
  return type == kTypes.end() ? at::ScalarType::Undefined : type->second;
}

at::ScalarType StoredTensor::float_dtype() const {
  const at::ScalarType type = scalar_type();
  require(at::isFloatingType(type) && !at::isFloat8Type(type), file.string(), ": ", name,
          " has the dtype ", dtype, ", but weights must be F32, F16 or BF16, or come with scales");
  return type;
}

Tensor StoredTensor::read_rows(Range rows, int64_t row_bytes) const {
  Tensor data = at::empty({rows.size, row_bytes}, at::kByte);
  File::open(file).read(offset + rows.begin * row_bytes, data.data_ptr(), data.numel());
  return data.view(scalar_type());
}

Tensor StoredTensor::read_bytes() const {
  Tensor data = at::empty({bytes}, at::kByte);
  File::open(file).read(offset, data.data_ptr(), bytes);
  return data;
}

Tensor StoredTensor::read() const {
  return read_bytes().view(float_dtype()).view(shape);
}

Tensor StoredTensor::read(const Box& box) const {
  const Box rows = {box.rows, Box::all_of(shape).columns};
  std::ignore = float_dtype();
  const Tensor data = read_rows(box.rows, bytes / shape.front()).view(rows.shape_in(shape));
  return box.within(rows).of(data);
}

void require_finite(const Tensor& values, const std::string& source, const std::string& name) {
  if (values.is_floating_point() && values.numel() > 0) {
    const auto [least, greatest] = at::aminmax(values);
    require(std::isfinite(least.item<double>()) && std::isfinite(greatest.item<double>()), source,
            ": ", name, " holds NaN or infinity; the weights are damaged, or their run diverged");
  }
}

TensorIndex read_safetensors(const Path& file) {
  const File input = File::open(file);
  const int64_t file_bytes = input.size();
  uint64_t header_bytes = 0;
  input.read(0, &header_bytes, kLengthBytes);
  require(header_bytes <= kMaxHeaderBytes, file.string(), " is not a safetensors file: its header ",
          "would have ", header_bytes, " bytes, and the limit is 100 MiB (an unfetched Git LFS ",
          "pointer looks like this)");
  std::string text(header_bytes, '\0');
  input.read(kLengthBytes, text.data(), std::ssize(text));

  const Json header = parse_json_object(text, "the header of " + file.string());
  TensorIndex index;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      index[name] = parse_entry(name, entry, file, kLengthBytes + std::ssize(text), file_bytes);
    }
  }
  check_disjoint(index);
  return index;
}

std::string write_safetensors(const Path& file, std::vector<PendingTensor> tensors) {
  // Wider elements come first, which aligns every tensor without gaps.
  std::ranges::stable_sort(tensors, std::greater{}, [](const PendingTensor& tensor) {
    return element_bytes(tensor.header);
  });
  Json entries = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const auto& [header, contents, later_rows] : tensors) {
    entries[header.name] = {{"dtype", header.dtype},
                            {"shape", header.shape},
                            {"data_offsets", {offset, offset + header.bytes}}};
    offset += header.bytes;
  }
  std::string text = entries.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');

  HashedFile output(file);
  const int64_t header_bytes = std::ssize(text);
  output.append(&header_bytes, kLengthBytes);
  output.append(text.data(), header_bytes);
  for (const PendingTensor& tensor : tensors) {
    int64_t written = 0;
    const auto append = [&](const std::function<Tensor()>& produce) {
      const Tensor data = produce().cpu().contiguous();
      const auto bytes = static_cast<int64_t>(data.nbytes());
      output.append(data.const_data_ptr(), bytes);
      written += bytes;
    };
    append(tensor.contents);
    std::ranges::for_each(tensor.later_rows, append);
    TORCH_CHECK(written == tensor.header.bytes, tensor.header.name,
                " does not have the size in its header");
  }
  return output.finish();
}

}  // namespace inphase
