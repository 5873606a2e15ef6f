#include "checkpoint/ngram_tables.h"

#include <array>

#include "core/error.h"

namespace inphase {
namespace {

constexpr const char* kTableModule = ".ngram_embedding";
constexpr int64_t kTableSlabRows = int64_t{1} << 20;

using HashField = std::vector<int64_t> NgramHash::*;
constexpr auto kHashTensors = std::to_array<std::pair<const char*, HashField>>({
    {".layer_multipliers", &NgramHash::multipliers},
    {".ngram_heads_vocab_sizes", &NgramHash::sizes},
    {".ngram_heads_offsets", &NgramHash::offsets},
});

const StoredWeight* weight_named(const ModelFolder& folder, const std::string& name) {
  const auto found = folder.weights().find(name);
  return found == folder.weights().end() ? nullptr : &found->second;
}

std::vector<const StoredWeight*> stored_rows(const ModelFolder& folder,
                                             const NgramTable::Spec& spec) {
  const std::string module = spec.name + kTableModule;
  std::vector<const StoredWeight*> parts;
  while (const StoredWeight* shard =
             weight_named(folder, c10::str(module, ".shard_", parts.size(), ".weight"))) {
    parts.push_back(shard);
  }
  if (parts.empty()) {
    parts.push_back(weight_named(folder, module + ".weight"));
    require(parts.front() != nullptr, folder.path().string(), " lacks the tensor ", module,
            ".weight or its shards, which the model's config.json calls for");
  }
  int64_t rows = 0;
  for (const StoredWeight* part : parts) {
    const StoredTensor& values = part->values;
    const at::ScalarType dtype = values.scalar_type();
    require((dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kFloat) &&
                dtype == parts.front()->values.scalar_type(),
            values.file.string(), ": ", values.name, " has the dtype ", values.dtype,
            ", but an n-gram table must be all F32, F16 or BF16; use the model's BF16 release");
    require(values.shape.size() == 2 && values.shape[1] == spec.width, values.file.string(), ": ",
            values.name, " has the shape ", at::IntArrayRef(values.shape),
            ", but the model's config.json calls for rows of ", spec.width);
    rows += values.shape[0];
  }
  require(rows == spec.rows, folder.path().string(), " holds ", rows, " rows of ", module,
          ", but the model's config.json calls for ", spec.rows);
  return parts;
}

NgramHash stored_hash(const ModelFolder& folder, const NgramTable::Spec& spec) {
  NgramHash hash = spec.hash;
  for (const auto& [suffix, field] : kHashTensors) {
    if (const StoredWeight* weight = weight_named(folder, spec.name + suffix)) {
      const StoredTensor& values = weight->values;
      const int64_t count = std::ssize(hash.*field);
      require(values.scalar_type() == at::kLong && values.shape == std::vector{count},
              values.file.string(), ": ", values.name, " must be ", count, " numbers in I64");
      File::open(values.file).read(values.offset, (hash.*field).data(), values.bytes);
    }
  }
  bool fits = std::ranges::min(hash.multipliers) >= 0 &&
              std::ranges::max(hash.multipliers) <= INT64_MAX / folder.config().vocab_size;
  for (size_t head = 0; head < hash.sizes.size(); ++head) {
    fits = fits && hash.sizes[head] > 0 && hash.offsets[head] >= 0 &&
           hash.offsets[head] <= spec.rows - hash.sizes[head];
  }
  require(fits, folder.path().string(), ": the multipliers, sizes and offsets of ", spec.name,
          " overflow, or lead outside its table");
  return hash;
}

}  // namespace

std::vector<const StoredWeight*> stored_table(const ModelFolder& folder, const NgramTable& table) {
  std::vector<const StoredWeight*> weights = stored_rows(folder, table.spec());
  for (const auto& [suffix, field] : kHashTensors) {
    if (const StoredWeight* weight = weight_named(folder, table.spec().name + suffix)) {
      weights.push_back(weight);
    }
  }
  return weights;
}

void open_table(const ModelFolder& folder, NgramTable& table) {
  const std::vector<const StoredWeight*> weights = stored_rows(folder, table.spec());
  std::map<Path, std::shared_ptr<const char>> files;
  std::vector<NgramTable::Part> parts;
  int64_t first_row = 0;
  for (const StoredWeight* weight : weights) {
    const StoredTensor& values = weight->values;
    std::shared_ptr<const char>& mapped = files[values.file];
    if (!mapped) {
      mapped = File::open(values.file).map();
    }
    parts.push_back({{mapped, mapped.get() + values.offset}, first_row});
    first_row += values.shape[0];
  }
  table.open(std::move(parts), weights.front()->values.scalar_type(),
             stored_hash(folder, table.spec()));
}

std::vector<PendingTensor> random_table(const NgramTable::Spec& spec) {
  const auto table = std::make_shared<NgramTable>(spec);
  table->open_random();
  std::vector<std::function<Tensor()>> slabs;
  for (int64_t first = 0; first < spec.rows; first += kTableSlabRows) {
    const int64_t count = std::min(kTableSlabRows, spec.rows - first);
    slabs.emplace_back([table, first, count] { return table->read(first, count); });
  }
  std::vector<PendingTensor> tensors = {
      {make_header(spec.name + kTableModule + ".weight", {spec.rows, spec.width}, at::kBFloat16),
       slabs.front(),
       {slabs.begin() + 1, slabs.end()}}};
  for (const auto& [suffix, field] : kHashTensors) {
    const std::vector<int64_t>& values = spec.hash.*field;
    tensors.push_back({make_header(spec.name + suffix, {std::ssize(values)}, at::kLong),
                       [values] { return at::tensor(values); }});
  }
  return tensors;
}

}  // namespace inphase
