#include "checkpoint/adapter_state.h"

#include <cmath>

#include "core/random.h"
#include "ops/graphs.h"

namespace inphase {
namespace {

constexpr const char* kMomentsFile = "optimizer.safetensors";
constexpr const char* kUpdatesName = "step";

std::map<std::string, Tensor> named_moments(const AdapterState& state) {
  std::map<std::string, Tensor> named;
  for (const auto& [suffix, flat] : {std::pair(".exp_avg", state.moments.mean),
                                     std::pair(".exp_avg_sq", state.moments.square)}) {
    for (const auto& [name, view] : state.layout->named(flat)) {
      named[name + suffix] = view;
    }
  }
  return named;
}

AdapterState zeros_for(const Model& model, LoraOptions options) {
  auto layout = std::make_shared<AdapterLayout>(model.lora().sites, std::move(options));
  return {layout, at::zeros({layout->elements()}, at::kFloat)};
}

void read_moments(AdapterState& state, const Path& file) {
  const TensorIndex stored = read_safetensors(file);
  const auto fill = [&](const std::string& name, const Tensor& target) {
    require(stored.contains(name) && stored.at(name).shape == target.sizes(), file.string(),
            " lacks ", name, " in the shape ", target.sizes());
    require_finite(target.copy_(stored.at(name).read()), file.string(), name);
  };
  state.moments = {at::zeros_like(state.values), at::zeros_like(state.values)};
  for (const auto& [name, view] : named_moments(state)) {
    fill(name, view);
  }
  const Tensor updates = at::zeros({1}, at::kDouble);
  fill(kUpdatesName, updates);
  state.updates = updates.item<int64_t>();
}

}  // namespace

AdapterState AdapterState::fresh(const Model& model, LoraOptions options, uint64_t seed) {
  AdapterState state = zeros_for(model, std::move(options));
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU).clone();
  for (const auto& [name, view] : state.layout->named(state.values)) {
    if (name.ends_with(kLoraDown)) {
      const double bound = 1 / std::sqrt(view.size(1));
      generator.set_current_seed(RandomKey(seed).with(name).bits());
      view.uniform_(-bound, bound, generator);
    }
  }
  return state;
}

AdapterState AdapterState::read(const Model& model, const Path& folder, bool with_moments) {
  const Adapter adapter = Adapter::read(folder, /*may_hold_head=*/false);
  AdapterState state = zeros_for(model, adapter.options());
  for (const auto& [name, view] : state.layout->named(state.values)) {
    view.copy_(adapter.factor(name, view.sizes()));
  }
  if (with_moments) {
    read_moments(state, folder / kMomentsFile);
  }
  return state;
}

void AdapterState::write(const Path& destination, const ModelFolder& base,
                         const std::string& base_name) const {
  const std::map<std::string, Tensor> views = layout->named(values);
  std::vector<std::string> names;
  names.reserve(views.size());
  for (const auto& [name, view] : views) {
    names.push_back(name);
  }
  const auto add_moments = [&](const Path& folder) {
    if (!moments.mean.defined()) {
      return;
    }
    std::map<std::string, Tensor> named = named_moments(*this);
    named[kUpdatesName] = at::tensor({static_cast<float>(updates)});
    std::vector<PendingTensor> tensors;
    tensors.reserve(named.size());
    for (const auto& [name, view] : named) {
      tensors.push_back({make_header(name, view.sizes().vec(), view.scalar_type()),
                         [own = view] { return own; }});
    }
    write_safetensors(folder / kMomentsFile, std::move(tensors));
  };
  const auto read_view = [&](const std::string& name) { return views.at(name); };
  Adapter::among(names, read_view, layout->options().alpha, destination)
      .write(destination, base.prefix(), base_name, add_moments);
}

std::shared_ptr<FixedAdapter> AdapterState::fixed(const Model& model) const {
  // Fresh pages are slow to fill, and zeroing them first keeps that time off the GPU's stream.
  const Tensor copy = at::zeros(values.sizes(), model.options().device(at::kCPU));
  const std::scoped_lock may_use_the_gpu(ops::graph_capture_mutex());
  const Tensor rounded = values.to(copy.scalar_type());
  // Other adapters' rows multiply these by zero, which must give zero.
  const LoraOptions& options = layout->options();
  const double scale = std::max(1.0, options.alpha / static_cast<double>(options.rank));
  constexpr double kLargest = 1e38;
  require(rounded.abs().max().item<double>() * scale < kLargest,
          "the adapter's weights are not finite");
  return std::make_shared<FixedAdapter>(layout, copy.copy_(rounded));
}

}  // namespace inphase
