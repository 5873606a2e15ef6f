#include "checkpoint/shards.h"

#include <iomanip>
#include <sstream>

#include "checkpoint/checksums.h"

namespace inphase {
namespace {

// Far above any real tensor, and low enough that no area overflows.
constexpr int64_t kMaxSide = int64_t{1} << 30;

/// A shard that does not start at the tensor's corner is named NAME@ROW,COLUMN.
std::string shard_name(const std::string& name, const Box& box) {
  const bool at_corner = box.rows.begin == 0 && box.columns.begin == 0;
  return at_corner ? name : c10::str(name, "@", box.rows.begin, ",", box.columns.begin);
}

Box place_of(const StoredTensor& shard) {
  require(!shard.shape.empty(), shard.file.string(), " is corrupt: ", shard.name, " is a scalar");
  Box box = Box::all_of(shard.shape);
  require(std::max(box.rows.size, box.columns.size) <= kMaxSide, shard.file.string(),
          " is corrupt: ", shard.name, " is too large");
  if (const size_t mark = shard.name.find('@'); mark != std::string::npos) {
    std::istringstream corner(shard.name.substr(mark + 1));
    int32_t row = -1;
    int32_t column = -1;
    char comma = 0;
    corner >> row >> comma >> column;
    require(!corner.fail() && corner.eof() && comma == ',' && std::min(row, column) >= 0 &&
                std::max(row, column) <= kMaxSide,
            shard.file.string(), " is corrupt: ", shard.name, " is not the name of a shard");
    box.rows.begin = row;
    box.columns.begin = column;
  }
  return box;
}

/// Shards differ only in their first two dimensions.
bool is_cut_like(const StoredTensor& shard, const StoredTensor& other) {
  return Box().shape_in(shard.shape) == Box().shape_in(other.shape);
}

Path shard_file(const Path& folder, const std::string& stem, int64_t rank, int64_t ranks) {
  const std::string number = c10::str("-", std::setw(5), std::setfill('0'), rank);
  return folder / c10::str(stem, ranks == 1 ? "" : number, ".safetensors");
}

}  // namespace

void CheckpointWriter::queue_shards(const std::string& stem,
                                    const std::vector<SavedTensor>& tensors, bool as_masters) {
  std::vector<PendingTensor>& pending = queued[shard_file(folder, stem, rank, ranks)];
  for (const SavedTensor& tensor : tensors) {
    if (!tensor.ref.is_first_holder()) {
      continue;
    }
    for (const OwnedShard& shard : tensor.ref.shards()) {
      const ops::MasterWeights part = part_of(tensor.owned, shard.in_owned);
      const at::ScalarType dtype = as_masters ? at::kFloat : part.value.scalar_type();
      pending.push_back(
          {make_header(shard_name(tensor.name, shard.in_whole), part.value.sizes().vec(), dtype),
           [part, as_masters] { return as_masters ? part.read() : part.value; }});
    }
  }
}

int64_t CheckpointWriter::queued_bytes() const {
  int64_t bytes = 0;
  for (const auto& [file, tensors] : queued) {
    for (const PendingTensor& tensor : tensors) {
      bytes += tensor.header.bytes;
    }
  }
  return bytes;
}

void CheckpointWriter::copy_queued() {
  for (auto& [file, tensors] : queued) {
    for (PendingTensor& tensor : tensors) {
      const Tensor live = tensor.contents();
      tensor.contents = [copy = at::empty(live.sizes(), live.scalar_type()).copy_(live)] {
        return copy;
      };
    }
  }
}

void CheckpointWriter::write_queued() {
  for (auto& [file, tensors] : std::exchange(queued, {})) {
    checksums[file.filename().string()] = write_safetensors(file, std::move(tensors));
  }
}

void CheckpointWriter::write_json(const std::string& name, const Json& value) {
  const std::string text = value.dump(2) + "\n";
  HashedFile file(folder / name);
  file.append(text.data(), std::ssize(text));
  checksums[name] = file.finish();
}

StoredShards::StoredShards(const Path& folder, const std::string& stem, int64_t ranks)
    : source_(ranks == 1 ? shard_file(folder, stem, 0, 1) : folder) {
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (auto& [name, shard] : read_safetensors(shard_file(folder, stem, rank, ranks))) {
      const Box box = place_of(shard);
      Whole& whole = tensors_[name.substr(0, name.find('@'))];
      require(whole.shards.empty() || is_cut_like(shard, whole.shards.front().second),
              shard.file.string(), " is corrupt: ", name,
              " does not fit its tensor's other shards");
      const Box reached = whole.shards.empty() ? box : Box::all_of(whole.shape);
      const Box extent = {{0, std::max(reached.rows.end(), box.rows.end())},
                          {0, std::max(reached.columns.end(), box.columns.end())}};
      whole.shape = extent.shape_in(shard.shape);
      whole.shards.emplace_back(box, std::move(shard));
    }
  }
}

std::vector<std::string> StoredShards::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, whole] : tensors_) {
    names.push_back(name);
  }
  return names;
}

const StoredShards::Whole& StoredShards::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), source_.string(), " lacks the tensor ", name,
          ", which the model's config.json calls for");
  return found->second;
}

Tensor StoredShards::read(const std::string& name, const std::vector<int64_t>& shape,
                          const Box& box) const {
  const Whole& whole = find(name);
  require(whole.shape == shape, source_.string(), ": ", name, " has the shape ",
          at::IntArrayRef(whole.shape), ", but the model's config.json calls for ",
          at::IntArrayRef(shape));
  int64_t covered = 0;
  for (const auto& [place, shard] : whole.shards) {
    covered += place.meet(box).area();
  }
  require(covered == box.area(), source_.string(), " is corrupt: the shards of ", name,
          " do not cover it exactly once");
  Tensor values = at::empty(box.shape_in(shape), whole.shards.front().second.float_dtype());
  for (const auto& [place, shard] : whole.shards) {
    if (const Box common = place.meet(box); common.area() > 0) {
      common.within(box).of(values).copy_(shard.read(common.within(place)));
    }
  }
  return values;
}

Tensor StoredShards::read(const std::string& name) const {
  const std::vector<int64_t>& shape = find(name).shape;
  return read(name, shape, Box::all_of(shape));
}

void StoredShards::fill(const std::vector<SavedTensor>& tensors) const {
  for (const auto& [name, ref, owned] : tensors) {
    for (const OwnedShard& shard : ref.shards()) {
      part_of(owned, shard.in_owned).write(read(name, ref.section().shape, shard.in_whole));
    }
  }
}

}  // namespace inphase
