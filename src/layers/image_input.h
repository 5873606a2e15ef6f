#pragma once

#include <list>

#include "layers/embedding.h"
#include "layers/vision_tower.h"
#include "ops/batch.h"

namespace inphase {

/// The embedding of a batch that has images: the vision tower's output takes the place of their
/// tokens' rows. Recent outputs are cached by their pixels, so the chunks of a prefill and the
/// passes of a step encode an image once between them.
class ImageInput {
 public:
  ImageInput(const Embedding& embedding, VisionTower tower)
      : embedding_(embedding), tower_(std::move(tower)) {}

  /// This rank's rows of the residual stream. In grad mode, if the tower learns, the result has a
  /// backward pass into it, which the batch must outlive. With `recomputes`, or if memory is short,
  /// that runs the tower again.
  Tensor embed(const ops::Batch& batch, bool recomputes);
  void accumulate_text_grad(const ops::Batch& batch, const Tensor& d_stream) const;

  /// How many images the tower has encoded for `embed`.
  int64_t encoded() const { return encoded_; }

 private:
  struct Entry {
    Image image;
    Tensor embeddings;

    int64_t bytes() const {
      return static_cast<int64_t>(image.pixels.nbytes() + embeddings.nbytes());
    }
  };

  Tensors embeddings_of(const Images& images);

  const Embedding& embedding_;
  VisionTower tower_;
  std::list<Entry> cache_;  // most recently used first
  int64_t cached_version_ = -1;
  int64_t encoded_ = 0;
};

}  // namespace inphase
