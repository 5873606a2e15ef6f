#include "layers/image_input.h"

#include "core/autograd.h"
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

  /// Float32, for each image. `d_rows` is the gradient of all the batch's rows.
  Tensors gradients(const Tensor& d_rows) const {
    Tensors grads;
    for (const Image& image : images) {
      grads.push_back(
          at::zeros({image.tokens(), d_rows.size(1)}, d_rows.options().dtype(at::kFloat)));
    }
    for (const auto& [index, rows] : uses) {
      rows->of_image(grads[index]).add_(rows->of_batch(d_rows));
    }
    return grads;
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

/// The text's rows from the table, and the images' from `embeddings`.
Tensor stream_of(const Embedding& table, const ops::Batch& batch, const OwnImages& own,
                 const Tensors& embeddings) {
  const at::NoGradGuard no_grad;
  const auto with_images = [&](Tensor stream) {
    for (const auto& [index, rows] : own.uses) {
      rows->of_batch(stream).copy_(rows->of_image(embeddings[index]));
    }
    return stream;
  };
  const Mesh& mesh = table.weight().mesh();
  if (mesh.tp.size() == 1) {
    return with_images(table.embed(batch.tokens));
  }
  const Tensor text = table.embed(text_tokens(batch));
  const Tensor part = with_images(at::zeros({batch.tokens.size(0), text.size(1)}, text.options()));
  return text + leave_branch(mesh, part);
}

}  // namespace

Tensors ImageInput::embeddings_of(const Images& images) {
  const at::NoGradGuard no_grad;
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

Tensor ImageInput::embed(const ops::Batch& batch, bool recomputes) {
  const Mesh& mesh = embedding_.weight().mesh();
  const OwnImages own(batch, mesh.tp);
  const bool learns = at::GradMode::is_enabled() && tower_.learns();
  // Keeping changes the order in which the images' gradients add up, which exact mode must not
  // leave to the free memory.
  const bool keeps = learns && !recomputes && batch.numerics == ops::Numerics::kFast &&
                     tower_.has_room_for_activations(own.images);
  const Tensors embeddings = keeps ? tower_.encode(own.images) : embeddings_of(own.images);
  encoded_ += keeps ? std::ssize(embeddings) : 0;
  Tensor stream = stream_of(embedding_, batch, own, embeddings);
  if (learns) {
    const auto backward = [=, this, &mesh, rows = batch.tokens.size(0)](const Tensors& grads) {
      const Tensors d_embeddings = own.gradients(leave_branch_backward(mesh, grads[0], rows));
      if (!keeps) {
        tower_.accumulate_grads(own.images, d_embeddings, recomputes);
      }
      return keeps ? d_embeddings : Tensors();
    };
    record_backward("Images", keeps ? embeddings : Tensors(), {stream}, backward);
  }
  return stream;
}

void ImageInput::accumulate_text_grad(const ops::Batch& batch, const Tensor& d_stream) const {
  embedding_.accumulate_embedding_grad(text_tokens(batch), d_stream);
}

}  // namespace inphase
