#pragma once

#include "layers/lora_options.h"
#include "layers/parameter_spec.h"

// For a model that serves many adapters at once. They are not among its parameters: each is one
// flat tensor, and the model only lists the places where they may act.
namespace inphase {

/// A fused linear layer, or the head.
struct AdapterSite {
  struct Module {
    std::string name;  // from "layers." on
    Range rows;        // of the fused output
    Tensor order;  // int64: the checkpoint's row for each of those, unless they are in its order
  };

  static AdapterSite of(const ParameterSpec& weight, at::Device device);

  int64_t inputs;
  int64_t outputs;
  std::vector<Module> modules;
};

/// An adapter's two GEMMs at one site. Its modules' A matrices are stacked, and each B lies in the
/// rows of its output and the columns of its A. The scale is part of `up`.
struct SiteFactors {
  Tensor down;  // [width, inputs]
  Tensor up;    // [outputs, width]
};

/// Where each A and B lies in an adapter's flat tensor, and in its `SiteFactors`.
class AdapterLayout {
 public:
  /// Refuses a target that names no module. No targets means every module but the head.
  AdapterLayout(std::shared_ptr<const AdapterSites> sites, LoraOptions options);

  const AdapterSites& sites() const { return *sites_; }
  const LoraOptions& options() const { return options_; }
  int64_t elements() const { return elements_; }

  /// It is 0 at a site where the adapter does nothing.
  int64_t width(size_t site) const;

  /// Views of a flat tensor, by names such as "layers.0.mlp.up_proj.lora_A.weight".
  std::map<std::string, Tensor> named(const Tensor& flat) const;

  /// `factors` must be zeros, and at least `width(site)` wide.
  void unpack(const Tensor& flat, size_t site, const SiteFactors& factors) const;

  /// Adds the gradient of a site's factors to a flat one.
  void add_gradient(const SiteFactors& d_factors, size_t site, const Tensor& d_flat) const;

 private:
  struct Part {
    const AdapterSite::Module* module;
    int64_t inputs;
    int64_t offset;  // of A, which B follows
    int64_t column;  // of `up`
  };

  SiteFactors in_flat(const Part& part, const Tensor& flat) const;
  SiteFactors in_site(const Part& part, const SiteFactors& factors) const;
  int64_t padded_rank() const;
  double scale() const { return options_.alpha / static_cast<double>(options_.rank); }

  std::shared_ptr<const AdapterSites> sites_;
  LoraOptions options_;
  std::vector<std::vector<Part>> parts_;  // by site
  int64_t elements_ = 0;
};

/// An adapter's weights that never change, on the host.
struct FixedAdapter {
  FixedAdapter(std::shared_ptr<const AdapterLayout> its_layout, Tensor its_values);

  std::shared_ptr<const AdapterLayout> layout;
  Tensor values;
  int64_t id;  // above 0, and no other has it
};

}  // namespace inphase
