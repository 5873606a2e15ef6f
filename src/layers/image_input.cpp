#include "layers/image_input.h"

#include "parallel/collectives.h"

namespace inphase {
namespace {

constexpr int64_t kImageCacheBytes = int64_t{1} << 30;  // of pixels and embeddings together
constexpr int64_t kMostCachedImages = 1024;

/// The distinct images of a batch that this rank of TP encodes, and where their rows are.
struct OwnImages {
  OwnImages(const ops::Batch& batch, const RankGroup& tp) {
    Images distinct;
    for (const ops::ImageRows& rows : batch.images) {
      const auto is_same = [&](const Image& other) { return other.has_pixels_of(rows.image); };
      const int64_t index = std::ranges::find_if(distinct, is_same) - distinct.begin();
      const bool is_new = index == std::ssize(distinct);
      if (is_new) {
        distinct.push_back(rows.image);
      }
      if (index % tp.size() == tp.rank()) {
        uses.emplace_back(index / tp.size(), &rows);
        if (is_new) {
          images.push_back(rows.image);
        }
      }
    }
  }

  Images images;
  std::vector<std::pair<int64_t, const ops::ImageRows*>> uses;  // each with its place in `images`
};

/// The batch's tokens, with -1 for those of images.
Tensor text_tokens(const ops::Batch& batch) {
  Tensor tokens = batch.tokens.clone();
  for (const ops::ImageRows& rows : batch.images) {
    rows.of_batch(tokens).fill_(-1);
  }
  return tokens;
}

}  // namespace

Tensors ImageInput::embeddings_of(const Images& images) {
  if (std::exchange(cached_version_, tower_.version()) != tower_.version()) {
    cache_.clear();
  }
  Tensors embeddings(images.size());
  Images missing;
  for (size_t index = 0; index < images.size(); ++index) {
    const auto is_same = [&](const Entry& each) { return each.image.has_pixels_of(images[index]); };
    if (const auto found = std::ranges::find_if(cache_, is_same); found != cache_.end()) {
      embeddings[index] = found->embeddings;
      cache_.splice(cache_.begin(), cache_, found);
    } else {
      missing.push_back(images[index]);
    }
  }
  const Tensors fresh = tower_.encode(missing);
  encoded_ += std::ssize(fresh);
  for (size_t index = 0, next = 0; index < images.size(); ++index) {
    if (!embeddings[index].defined()) {
      embeddings[index] = fresh[next++];
      cache_.push_front({images[index], embeddings[index]});
    }
  }
  auto end = cache_.begin();
  for (int64_t count = 0, bytes = 0;
       end != cache_.end() && count < kMostCachedImages && bytes < kImageCacheBytes; ++count) {
    bytes += (end++)->bytes();
  }
  cache_.erase(end, cache_.end());
  return embeddings;
}

Tensor ImageInput::embed(const ops::Batch& batch) {
  const at::NoGradGuard no_grad;
  const Mesh& mesh = embedding_.weight().mesh();
  const OwnImages own(batch, mesh.tp);
  const Tensors embeddings = embeddings_of(own.images);
  const auto with_images = [&](Tensor stream) {
    for (const auto& [index, rows] : own.uses) {
      rows->of_batch(stream).copy_(rows->of_image(embeddings[index]));
    }
    return stream;
  };
  if (mesh.tp.size() == 1) {
    return with_images(embedding_.embed(batch.tokens));
  }
  const Tensor text = embedding_.embed(text_tokens(batch));
  const Tensor part = with_images(at::zeros({batch.tokens.size(0), text.size(1)}, text.options()));
  return text + leave_branch(mesh, part);
}

void ImageInput::accumulate_grads(const ops::Batch& batch, const Tensor& d_stream,
                                  bool recomputes) const {
  embedding_.accumulate_embedding_grad(text_tokens(batch), d_stream);
  if (!tower_.learns()) {
    return;
  }
  const Mesh& mesh = embedding_.weight().mesh();
  const Tensor d_rows = leave_branch_backward(mesh, d_stream, batch.tokens.size(0));
  const OwnImages own(batch, mesh.tp);
  Tensors d_embeddings;
  for (const Image& image : own.images) {
    d_embeddings.push_back(
        at::zeros({image.tokens(), d_rows.size(1)}, d_rows.options().dtype(at::kFloat)));
  }
  for (const auto& [index, rows] : own.uses) {
    rows->of_image(d_embeddings[index]).add_(rows->of_batch(d_rows));
  }
  tower_.accumulate_grads(own.images, d_embeddings, recomputes);
}

}  // namespace inphase
