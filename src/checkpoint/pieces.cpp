#include "checkpoint/pieces.h"

#include <iomanip>
#include <sstream>

#include "checkpoint/checksums.h"

namespace inphase {
namespace {

// Far above any real tensor, and low enough that no area overflows.
constexpr int64_t kMaxSide = int64_t{1} << 30;

/// A piece that does not start at the tensor's corner is named NAME@ROW,COLUMN.
std::string piece_name(const std::string& name, const Box& box) {
  const bool at_corner = box.rows.begin == 0 && box.columns.begin == 0;
  return at_corner ? name : c10::str(name, "@", box.rows.begin, ",", box.columns.begin);
}

Box place_of(const StoredTensor& piece) {
  require(!piece.shape.empty(), piece.file.string(), " is corrupt: ", piece.name, " is a scalar");
  Box box = Box::all_of(piece.shape);
  require(std::max(box.rows.size, box.columns.size) <= kMaxSide, piece.file.string(),
          " is corrupt: ", piece.name, " is too large");
  if (const size_t mark = piece.name.find('@'); mark != std::string::npos) {
    std::istringstream corner(piece.name.substr(mark + 1));
    int32_t row = -1;
    int32_t column = -1;
    char comma = 0;
    corner >> row >> comma >> column;
    require(!corner.fail() && corner.eof() && comma == ',' && std::min(row, column) >= 0 &&
                std::max(row, column) <= kMaxSide,
            piece.file.string(), " is corrupt: ", piece.name, " is not the name of a piece");
    box.rows.begin = row;
    box.columns.begin = column;
  }
  return box;
}

/// Pieces differ only in their first two dimensions.
bool is_cut_like(const StoredTensor& piece, const StoredTensor& other) {
  return Box().shape_in(piece.shape) == Box().shape_in(other.shape);
}

Path piece_file(const Path& folder, const std::string& stem, int64_t rank, int64_t ranks) {
  const std::string number = c10::str("-", std::setw(5), std::setfill('0'), rank);
  return folder / c10::str(stem, ranks == 1 ? "" : number, ".safetensors");
}

}  // namespace

void CheckpointWriter::write_pieces(const std::string& stem,
                                    const std::vector<SavedTensor>& tensors, bool as_masters) {
  std::vector<PendingTensor> pending;
  for (const SavedTensor& tensor : tensors) {
    if (!tensor.ref.is_first_holder()) {
      continue;
    }
    for (const OwnedPiece& piece : tensor.ref.pieces()) {
      const ops::MasterWeights part = part_of(tensor.owned, piece.in_owned);
      const at::ScalarType dtype = as_masters ? at::kFloat : part.value.scalar_type();
      pending.push_back(
          {make_header(piece_name(tensor.name, piece.in_whole), part.value.sizes().vec(), dtype),
           [part, as_masters] { return as_masters ? part.read() : part.value; }});
    }
  }
  const Path file = piece_file(folder, stem, rank, ranks);
  checksums[file.filename().string()] = write_safetensors(file, std::move(pending));
}

void CheckpointWriter::write_json(const std::string& name, const Json& value) {
  const std::string text = value.dump(2) + "\n";
  HashedFile file(folder / name);
  file.append(text.data(), std::ssize(text));
  checksums[name] = file.finish();
}

StoredPieces::StoredPieces(const Path& folder, const std::string& stem, int64_t ranks)
    : source_(ranks == 1 ? piece_file(folder, stem, 0, 1) : folder) {
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (auto& [name, piece] : read_safetensors(piece_file(folder, stem, rank, ranks))) {
      const Box box = place_of(piece);
      Whole& whole = tensors_[name.substr(0, name.find('@'))];
      require(whole.pieces.empty() || is_cut_like(piece, whole.pieces.front().second),
              piece.file.string(), " is corrupt: ", name,
              " does not fit its tensor's other pieces");
      const Box reached = whole.pieces.empty() ? box : Box::all_of(whole.shape);
      const Box extent = {{0, std::max(reached.rows.end(), box.rows.end())},
                          {0, std::max(reached.columns.end(), box.columns.end())}};
      whole.shape = extent.shape_in(piece.shape);
      whole.pieces.emplace_back(box, std::move(piece));
    }
  }
}

std::vector<std::string> StoredPieces::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, whole] : tensors_) {
    names.push_back(name);
  }
  return names;
}

const StoredPieces::Whole& StoredPieces::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), source_.string(), " lacks the tensor ", name,
          ", which the model's config.json calls for");
  return found->second;
}

Tensor StoredPieces::read(const std::string& name, const std::vector<int64_t>& shape,
                          const Box& box) const {
  const Whole& whole = find(name);
  require(whole.shape == shape, source_.string(), ": ", name, " has the shape ",
          at::IntArrayRef(whole.shape), ", but the model's config.json calls for ",
          at::IntArrayRef(shape));
  int64_t covered = 0;
  for (const auto& [place, piece] : whole.pieces) {
    covered += place.meet(box).area();
  }
  require(covered == box.area(), source_.string(), " is corrupt: the pieces of ", name,
          " do not cover it exactly once");
  Tensor values = at::empty(box.shape_in(shape), whole.pieces.front().second.float_dtype());
  for (const auto& [place, piece] : whole.pieces) {
    if (const Box common = place.meet(box); common.area() > 0) {
      common.within(box).of(values).copy_(piece.read(common.within(place)));
    }
  }
  return values;
}

Tensor StoredPieces::read(const std::string& name) const {
  const std::vector<int64_t>& shape = find(name).shape;
  return read(name, shape, Box::all_of(shape));
}

void StoredPieces::fill(const std::vector<SavedTensor>& tensors) const {
  for (const auto& [name, ref, owned] : tensors) {
    for (const OwnedPiece& piece : ref.pieces()) {
      part_of(owned, piece.in_owned).write(read(name, ref.section().shape, piece.in_whole));
    }
  }
}

}  // namespace inphase
