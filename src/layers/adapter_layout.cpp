#include "layers/adapter_layout.h"

#include <atomic>
#include <set>

#include "core/error.h"

namespace inphase {
namespace {

Tensor row_order(const Section& section, at::Device device) {
  if (section.split.by_columns || section.split.ranges.size() < 2) {
    return {};
  }
  Tensors runs;
  for (const Range& run : section.split.ranges) {
    runs.push_back(at::arange(run.begin, run.end()));
  }
  return at::cat(runs).to(device);
}

}  // namespace

AdapterSite AdapterSite::of(const ParameterSpec& weight, at::Device device) {
  AdapterSite site = {weight.shape.back(), weight.shape.front()};
  for (const Section& section : weight.sections) {
    const std::string module = section.name.substr(0, section.name.rfind('.'));
    const size_t begin = module.find("layers.");
    site.modules.push_back(
        {weight.of_vocabulary ? kHeadModule : module.substr(begin == std::string::npos ? 0 : begin),
         section.place().rows, row_order(section, device)});
  }
  return site;
}

AdapterLayout::AdapterLayout(std::shared_ptr<const AdapterSites> sites, LoraOptions options)
    : sites_(std::move(sites)), options_(std::move(options)) {
  require(sites_ != nullptr, "this model was not loaded to take several adapters");
  require(options_.rank > 0, "an adapter's rank must be positive, but is ", options_.rank);
  const std::vector<std::string>& targets = options_.targets;
  std::set<std::string> unmatched(targets.begin(), targets.end());
  for (const AdapterSite& site : *sites_) {
    std::vector<Part>& parts = parts_.emplace_back();
    for (const AdapterSite::Module& module : site.modules) {
      const auto names_it = [&](const std::string& each) {
        return names_module(each, module.name);
      };
      if (targets.empty() ? module.name != kHeadModule : std::ranges::any_of(targets, names_it)) {
        std::erase_if(unmatched, names_it);
        parts.push_back({&module, site.inputs, elements_, std::ssize(parts) * padded_rank()});
        elements_ += options_.rank * (site.inputs + module.rows.size);
      }
    }
  }
  if (!unmatched.empty()) {
    const std::string& module = *unmatched.begin();
    refuse("the adapter is for ", module,
           is_of_experts(module)
               ? ", and one on routed experts can only be served alone, by --adapter"
               : ", where this model takes none");
  }
}

/// A GEMM adds up its products in groups of at most this many. So padding with whole groups of
/// zeros, as stacking several adapters does, leaves the bits of each sum alone.
int64_t AdapterLayout::padded_rank() const {
  constexpr int64_t kGroup = 32;
  return round_up(options_.rank, kGroup);
}

int64_t AdapterLayout::width(size_t site) const {
  return std::ssize(parts_[site]) * padded_rank();
}

SiteFactors AdapterLayout::in_flat(const Part& part, const Tensor& flat) const {
  const int64_t rank = options_.rank;
  const int64_t of_down = rank * part.inputs;
  return {flat.narrow(0, part.offset, of_down).view({rank, -1}),
          flat.narrow(0, part.offset + of_down, rank * part.module->rows.size).view({-1, rank})};
}

SiteFactors AdapterLayout::in_site(const Part& part, const SiteFactors& factors) const {
  return {factors.down.narrow(0, part.column, options_.rank),
          Box{part.module->rows, {part.column, options_.rank}}.of(factors.up)};
}

std::map<std::string, Tensor> AdapterLayout::named(const Tensor& flat) const {
  std::map<std::string, Tensor> views;
  for (const std::vector<Part>& parts : parts_) {
    for (const Part& part : parts) {
      const auto [down, up] = in_flat(part, flat);
      views[c10::str(part.module->name, kLoraDown)] = down;
      views[c10::str(part.module->name, kLoraUp)] = up;
    }
  }
  return views;
}

void AdapterLayout::unpack(const Tensor& flat, size_t site, const SiteFactors& factors) const {
  for (const Part& part : parts_[site]) {
    const SiteFactors from = in_flat(part, flat);
    const SiteFactors to = in_site(part, factors);
    to.down.copy_(from.down);
    const Tensor& order = part.module->order;
    to.up.copy_(order.defined() ? from.up.index_select(0, order) : from.up);
    if (scale() != 1) {
      to.up.mul_(scale());
    }
  }
}

void AdapterLayout::add_gradient(const SiteFactors& d_factors, size_t site,
                                 const Tensor& d_flat) const {
  for (const Part& part : parts_[site]) {
    const SiteFactors from = in_site(part, d_factors);
    const SiteFactors to = in_flat(part, d_flat);
    to.down.add_(from.down);
    if (const Tensor& order = part.module->order; order.defined()) {
      to.up.index_add_(0, order, from.up, scale());
    } else {
      to.up.add_(from.up, scale());
    }
  }
}

FixedAdapter::FixedAdapter(std::shared_ptr<const AdapterLayout> its_layout, Tensor its_values)
    : layout(std::move(its_layout)), values(std::move(its_values)) {
  static std::atomic<int64_t> latest = 0;
  id = ++latest;
}

}  // namespace inphase
