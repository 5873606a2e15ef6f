#pragma once

#include <deque>
#include <optional>

#include "core/visiting_state.h"
#include "layers/parameter_spec.h"
#include "ops/adamw.h"
#include "parallel/mesh.h"

namespace inphase {

/// Weights are not autograd leaves, which would round their gradients to the weights' dtype.
/// Each backward adds into the float32 `grad()` instead.
///
/// As in ZeRO, a replica owns some of a matrix's rows: only it has their master weights and
/// optimizer state, and only it updates them.
class Parameter {
 public:
  Parameter(ParameterSpec spec, at::TensorOptions model_options, bool frozen, const Mesh& mesh);

  const ParameterSpec& spec() const { return spec_; }
  const Mesh& mesh() const { return *mesh_; }
  at::TensorOptions options() const { return options_; }
  at::ScalarType model_dtype() const { return model_dtype_; }

  /// The ranks that have this part of the model.
  const RankGroup& replicas() const {
    return spec_.of_experts ? mesh_->expert_replicas : mesh_->replicas;
  }

  /// A frozen parameter gets no gradient.
  bool is_frozen() const { return frozen_; }

  /// Makes it fixed. Call before `allocate`.
  void freeze() { frozen_ = spec_.fixed = true; }

  /// Makes it frozen, and keeps it quantised. Every replica then holds all its rows, and it has no
  /// `value()` and no `owned()`. Call before `allocate`.
  void pack_as(const ops::Packing& packing);
  bool is_packed() const { return spec_.packing.encoding != ops::Encoding::kPlain; }

  /// For loading codes and scales.
  ops::PackedMatrix& packed() { return value_.packed; }

  /// Gives a packed parameter an `owned()` on this device, which the next `publish` quantises.
  void open(at::Device device) { owned_.value = at::zeros(spec_.shape, options_.device(device)); }

  /// `owned()`, or a copy on the host of the values that are packed.
  ops::MasterWeights masters() const;

  /// Allocates zeroed values. Only a trainable parameter gets float32 master weights.
  void allocate(bool trainable);

  /// For a trained float32 parameter: from the next `publish` on, `value()` is the masters rounded
  /// to `dtype`, though still stored as float32.
  void round_value_to(at::ScalarType dtype);

  /// Replaces `allocate`: copies another model's parameter, or shares it if it is a frozen matrix.
  void take_values(const Parameter& other);

  /// Under FSDP, it is defined only while a `Gathered` holds this parameter.
  const Tensor& value() const { return value_.exact; }

  bool needs_gathering() const { return !value().defined() && !is_packed(); }

  /// For a parameter that has a value only at times: sets it, perhaps with padding rows, and
  /// quantises it.
  void hold(const Tensor& padded);
  void let_go() { set_padded_value({}); }

  /// The value with its quantised copy, which dates from the last `publish`.
  const ops::QuantisedWeight& quantised() const { return value_; }

  /// The value of a float32 parameter, as an op's input whose gradient lands in `grad()`.
  Tensor tracked();

  /// This rank's part of the gradient. It starts at zero, and takes memory only until it is reduced
  /// or released.
  const Tensor& grad();

  bool is_sharded() const {
    return spec_.is_matrix() && !spec_.replicated && replicas().size() > 1;
  }

  /// All replicas own equally many rows, so the last ranges may extend into padding.
  Range owned_rows() const { return owned_rows_; }
  std::vector<int64_t> owned_shape() const;
  const ops::MasterWeights& owned() const { return owned_; }

  /// Call after the owned rows change. All-gathers them, except under FSDP, and requantises.
  void publish();

  /// It grows whenever `value()` may have changed.
  int64_t version() const { return version_; }

  /// Moves `grad()` out as [replicas, elements per replica], ready for a reduce-scatter.
  Tensor take_grad_by_owner();

  /// The gradient of the owned rows. It is `grad()` itself unless the parameter is sharded.
  const Tensor& owned_grad();
  void release_grad();

  // Offloading, which train/offloading.h directs.

  void move_low_bits_to_host();
  Tensor& low_bits() { return owned_.low_bits; }

  /// From now on the gradient is on the device only from `grad()` until it is sent to the host.
  void keep_grad_on_host() { host_grad_.emplace(); }
  void allocate_host_grad();
  bool has_grad_on_host() const { return host_grad_.has_value(); }
  bool has_grad_on_device() const { return grad_.defined(); }
  void start_fetching_grad();
  Transfer send_grad_to_host(bool measures);

  /// The same, at once, if an offloaded gradient was left on the device.
  void send_back_grad();

  struct HostGrad {
    Tensor values;
    Tensor norms;  // of each section, if it was measured
    bool is_current = false;
  };

  /// Null unless the host has the gradient, and the device does not.
  const HostGrad* grad_on_host() const;

  /// The norms of the gradient's sections, where this rank holds them first.
  Tensor grad_norms();

  /// Moves the value out, with its padding. It comes back beside the device's other work, and may
  /// be used after `await_value`.
  Tensor swap_out();
  void start_swapping_in(const Tensor& on_host);
  void await_value();

 private:
  bool is_gathered_on_demand() const { return is_sharded() && mesh_->layout.fsdp; }
  std::vector<int64_t> padded_shape() const;
  void set_padded_value(const Tensor& padded);

  ParameterSpec spec_;
  at::TensorOptions options_;
  at::ScalarType model_dtype_;
  bool frozen_;
  const Mesh* mesh_;
  Range owned_rows_;
  std::optional<at::ScalarType> rounded_to_;
  ops::MasterWeights owned_;
  Tensor padded_value_;  // the owned rows of all replicas
  ops::QuantisedWeight value_;
  Tensor padded_grad_;
  Tensor grad_;
  Tensor owned_grad_;
  int64_t version_ = 0;

  std::optional<HostGrad> host_grad_;
  Transfer arriving_grad_;
  std::optional<Transfer> arriving_value_;
};

/// Parameters that are used together, and so are gathered and reduced together.
using Unit = std::vector<Parameter*>;

/// A rank's parameters, in the order of their declaration and at fixed addresses.
class Parameters {
 public:
  /// With `frozen_base`, only an adapter's parameters learn.
  Parameters(at::TensorOptions options, bool frozen_base, const Mesh& mesh)
      : options_(options), frozen_base_(frozen_base), mesh_(mesh) {}

  Parameter& add(ParameterSpec spec);
  Parameter& add(std::string name, const std::vector<int64_t>& shape, Init init, Split split);

  /// Freezes all base parameters that are added from now on.
  void freeze_the_rest() { frozen_base_ = true; }

  /// Returns the parameters that were added since the last call.
  Unit close_unit() { return std::exchange(open_unit_, {}); }
  Unit all();
  void publish();

  at::TensorOptions options() const { return options_; }
  const Mesh& mesh() const { return mesh_; }

  /// Of the optimizer that trains them. Whoever needs the GPU's memory makes it leave.
  VisitingState& visiting_state() const { return visiting_state_; }

  /// The unsharded element count, without routers' selection biases and hash tables.
  int64_t element_count() const;

  auto begin() { return all_.begin(); }
  auto end() { return all_.end(); }
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  at::TensorOptions options_;
  bool frozen_base_;
  const Mesh& mesh_;
  std::deque<Parameter> all_;
  Unit open_unit_;
  mutable VisitingState visiting_state_;
};

}  // namespace inphase
