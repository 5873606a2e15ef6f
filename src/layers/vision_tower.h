#pragma once

#include "layers/parameter.h"
#include "ops/patches.h"

namespace inphase {

inline constexpr const char* kVisionPrefix = "model.visual.";
inline constexpr const char* kVisionTensor = "model.visual.pos_embed.weight";  // every tower has it

struct VisionOptions {
  ops::PatchShape patch;
  int64_t layers;
  int64_t width;
  int64_t heads;
  int64_t mlp_width;
  int64_t table_entries;  // of the learnt positions; a square number
  int64_t output_width;
  double rope_theta;
};

/// Qwen3.5's ViT, which turns an image into the embeddings of its tokens. Every rank has all of it,
/// so it runs no collective, and ranks may differ in how many images they have.
class VisionTower {
 public:
  VisionTower(Parameters& parameters, const VisionOptions& options, ops::Numerics numerics,
              bool learns);

  bool learns() const;

  /// It changes whenever the weights may have.
  int64_t version() const;

  /// For each image, [tokens, output width]. In grad mode they keep all activations.
  Tensors encode(const Images& images) const;
  bool has_room_for_activations(const Images& images) const;

  /// For results of `encode` that kept none: runs the images again, and adds to the weights'
  /// gradients. With `recomputes`, or if memory is short, it keeps only each layer's input.
  void accumulate_grads(const Images& images, const Tensors& d_embeddings, bool recomputes) const;

 private:
  /// A linear layer or a LayerNorm.
  struct Affine {
    Parameter* weight;
    Parameter* bias;
  };
  struct Mlp {
    Affine norm;
    Affine up;
    Affine down;
  };
  struct Layer {
    Affine norm;
    Affine input;
    Affine output;
    Mlp mlp;
  };

  int64_t patches_of(const Image& image) const;

  /// Cuts the images into runs that each take one pass.
  std::vector<Images> passes_over(const Images& images) const;
  Tensor run_pass(const Images& images, bool recomputes) const;

  Tensor linear(const Affine& layer, const Tensor& x) const;
  Tensor gelu(const Tensor& x, bool by_tanh) const;
  Tensor embed(const ops::Patches& patches) const;
  Tensor run(const Layer& layer, const Tensor& x, const ops::Patches& patches) const;
  Tensor run_again_in_backward(const Layer& layer, const Tensor& x,
                               const ops::Patches& patches) const;
  Tensor merge(const Tensor& x) const;

  VisionOptions options_;
  ops::Numerics numerics_;
  Unit unit_;
  Affine projection_{};
  Parameter* table_ = nullptr;
  std::vector<Layer> layers_;
  Mlp merger_{};
};

}  // namespace inphase
