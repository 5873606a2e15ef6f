#include "layers/vision_tower.h"

#include <cmath>
#include <numbers>

#include "core/autograd.h"
#include "core/device.h"
#include "ops/gemm.h"

namespace inphase {
namespace {

// A pass takes further images up to this many patches.
constexpr int64_t kPassPatches = 16384;

Tensor layer_norm(const Tensor& x, Parameter* weight, Parameter* bias) {
  const auto dtype = x.scalar_type();
  return at::layer_norm(x, {x.size(1)}, weight->tracked().to(dtype), bias->tracked().to(dtype),
                        /*eps=*/1e-6);
}

}  // namespace

VisionTower::VisionTower(Parameters& parameters, const VisionOptions& options,
                         ops::Numerics numerics, bool learns)
    : options_(options), numerics_(numerics) {
  const auto add = [&](const std::string& name, const std::vector<int64_t>& shape, Init init) {
    // The ranks of TP share out the images, so each has a part of the gradient.
    ParameterSpec spec = ParameterSpec::of(
        {.name = kVisionPrefix + name, .shape = shape, .split = Split::summed_copy()}, init);
    spec.replicated = true;
    spec.frozen = !learns;
    spec.stays_float = kVisionPrefix + name == kVisionTensor;  // a table, which Muon must leave
    return unit_.emplace_back(&parameters.add(std::move(spec)));
  };
  const auto affine = [&](const std::string& name, const std::vector<int64_t>& shape) {
    return Affine{add(name + ".weight", shape, shape.size() == 1 ? Init::kOnes : Init::kNormal),
                  add(name + ".bias", {shape.front()}, Init::kZeros)};
  };
  const int64_t width = options.width;
  const auto [side, merge, frames] = options.patch;
  projection_ = affine("patch_embed.proj", {width, 3, frames, side, side});
  table_ = add("pos_embed.weight", {options.table_entries, width}, Init::kNormal);
  for (int64_t layer = 0; layer < options.layers; ++layer) {
    const std::string name = c10::str("blocks.", layer, ".");
    layers_.push_back({affine(name + "norm1", {width}),
                       affine(name + "attn.qkv", {3 * width, width}),
                       affine(name + "attn.proj", {width, width}),
                       {affine(name + "norm2", {width}),
                        affine(name + "mlp.linear_fc1", {options.mlp_width, width}),
                        affine(name + "mlp.linear_fc2", {width, options.mlp_width})}});
  }
  const int64_t merged = width * merge * merge;
  merger_ = {affine("merger.norm", {width}), affine("merger.linear_fc1", {merged, merged}),
             affine("merger.linear_fc2", {options.output_width, merged})};
  parameters.close_unit();
}

bool VisionTower::learns() const {
  return !std::ranges::all_of(unit_, &Parameter::is_frozen);
}

int64_t VisionTower::version() const {
  int64_t sum = 0;
  for (const Parameter* parameter : unit_) {
    sum += parameter->version();
  }
  return sum;
}

Tensor VisionTower::linear(const Affine& layer, const Tensor& x) const {
  const Tensor input = x.detach();
  const Tensor weight = layer.weight->value().flatten(1).to(x.scalar_type());
  const Tensor bias = layer.bias->value().to(x.scalar_type());
  // cuBLASLt adds the bias inside its GEMM. BLAS on a CPU would round by the number of threads.
  Tensor out = x.is_cuda() ? at::addmm(bias, input, weight.t())
                           : ops::project(input, weight, {}, ops::Numerics::kExact).add_(bias);
  if (at::GradMode::is_enabled()) {
    const auto backward = [layer, input, weight,
                           goes_on = x.requires_grad()](const Tensors& grads) {
      const Tensor d_out = grads[0].contiguous();
      if (!layer.weight->is_frozen()) {
        ops::accumulate_weight_grad(layer.weight->grad().flatten(1), d_out, input);
      }
      if (!layer.bias->is_frozen()) {
        layer.bias->grad().add_(d_out.sum({0}, /*keepdim=*/false, at::kFloat));
      }
      return Tensors{goes_on ? ops::project_back(d_out, weight) : Tensor()};
    };
    record_backward("VisionLinear", {x}, {out}, backward);
  }
  return out;
}

Tensor VisionTower::gelu(const Tensor& x, bool by_tanh) const {
  if (x.is_cuda() || numerics_ == ops::Numerics::kFast) {
    return at::gelu(x, by_tanh ? "tanh" : "none");
  }
  // ATen's own rounds otherwise at the end of each thread's share.
  const Tensor wide = widen(x);
  const Tensor sign =
      by_tanh ? (std::sqrt(2 / std::numbers::pi) * (wide + 0.044715 * wide * wide * wide)).tanh()
              : (wide * std::sqrt(0.5)).erf();
  return (0.5 * wide * (1 + sign)).to(x.scalar_type());
}

Tensor VisionTower::embed(const ops::Patches& patches) const {
  const at::ScalarType dtype = table_->model_dtype();
  Tensor table = table_->value().detach();
  if (at::GradMode::is_enabled() && !table_->is_frozen()) {
    record_backward("VisionPositions", {}, {table}, [weight = table_](const Tensors& grads) {
      weight->grad().add_(grads[0]);
      return Tensors();
    });
  }
  return linear(projection_, patches.values(dtype)) + patches.sample_table(table).to(dtype);
}

Tensor VisionTower::run(const Layer& layer, const Tensor& x, const ops::Patches& patches) const {
  const auto& [norm, input, output, mlp] = layer;
  const Tensor projected = linear(input, layer_norm(x, norm.weight, norm.bias));
  const Tensor mixed = x + linear(output, patches.attend(projected, numerics_));
  const Tensor inner = linear(mlp.up, layer_norm(mixed, mlp.norm.weight, mlp.norm.bias));
  return mixed + linear(mlp.down, gelu(inner, /*by_tanh=*/true));
}

Tensor VisionTower::merge(const Tensor& x) const {
  const auto& [norm, up, down] = merger_;
  const Tensor joined =
      layer_norm(x, norm.weight, norm.bias).view({-1, up.weight->value().size(1)});
  return linear(down, gelu(linear(up, joined), /*by_tanh=*/false));
}

int64_t VisionTower::patches_of(const Image& image) const {
  return image.tokens() * options_.patch.merge * options_.patch.merge;
}

std::vector<Images> VisionTower::passes_over(const Images& images) const {
  // Alone in its pass, an image gets the same bits whatever the batch.
  const bool packs = table_->options().device().is_cuda() && numerics_ == ops::Numerics::kFast;
  std::vector<Images> passes;
  int64_t room = 0;
  for (const Image& image : images) {
    if (!packs || patches_of(image) > room) {
      passes.emplace_back();
      room = kPassPatches;
    }
    passes.back().push_back(image);
    room -= patches_of(image);
  }
  return passes;
}

Tensor VisionTower::run_again_in_backward(const Layer& layer, const Tensor& x,
                                          const ops::Patches& patches) const {
  Tensor output;
  {
    const at::NoGradGuard no_grad;
    output = run(layer, x, patches);
  }
  const auto backward = [this, &layer, patches, input = x.detach()](const Tensors& grads) {
    const at::AutoGradMode grad_mode(true);
    const Tensor leaf = as_leaf(input);
    run_backward(run(layer, leaf, patches), grads[0]);
    return Tensors{leaf.grad()};
  };
  record_backward("VisionLayer", {x}, {output}, backward);
  return output;
}

Tensor VisionTower::run_pass(const Images& images, bool recomputes) const {
  const ops::Patches patches(images, options_.patch, options_.width / options_.heads,
                             options_.rope_theta, table_->options().device());
  Tensor x = embed(patches);
  for (const Layer& layer : layers_) {
    x = recomputes ? run_again_in_backward(layer, x, patches) : run(layer, x, patches);
  }
  return merge(x);
}

Tensors VisionTower::encode(const Images& images) const {
  Tensors embeddings;
  for (const Images& pass : passes_over(images)) {
    std::vector<int64_t> tokens(pass.size());
    std::ranges::transform(pass, tokens.begin(), &Image::tokens);
    // Copies, so that keeping one image's does not keep the others'.
    for (const Tensor& own : run_pass(pass, /*recomputes=*/false).split_with_sizes(tokens)) {
      embeddings.push_back(own.clone());
    }
  }
  return embeddings;
}

bool VisionTower::has_room_for_activations(const Images& images) const {
  // A layer keeps up to this many for each patch, if its heads are padded to twice their width.
  const int64_t values = 13 * options_.width + 2 * options_.mlp_width;
  const auto value_bytes = static_cast<int64_t>(at::elementSize(table_->model_dtype()));
  int64_t patches = 0;
  for (const Image& image : images) {
    patches += patches_of(image);
  }
  // The rest is for the language model's.
  return patches * options_.layers * values * value_bytes <=
         available_bytes(table_->options().device()) / 3;
}

void VisionTower::accumulate_grads(const Images& images, const Tensors& d_embeddings,
                                   bool recomputes) const {
  const at::AutoGradMode grad_mode(true);
  at::TensorList rest = d_embeddings;
  for (const Images& pass : passes_over(images)) {
    run_backward(run_pass(pass, recomputes || !has_room_for_activations(pass)),
                 at::cat(rest.slice(0, pass.size())));
    rest = rest.slice(pass.size());
  }
}

}  // namespace inphase
