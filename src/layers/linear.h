#pragma once

#include "layers/lora.h"
#include "layers/row_adapters.h"
#include "ops/skinny_gemm.h"

namespace inphase {

/// One or more of a checkpoint's linear layers that read the same input, fused into one GEMM.
class Linear {
 public:
  struct Output {
    std::string name;  // without ".weight"
    int64_t width;
    Split split;
  };
  struct Options {
    bool bias = false;
    int64_t width_multiple = 1;  // columns of zeros pad the output to this
    bool sensitive = false;      // it is never quantised
    bool fixed = false;          // only an adapter on it learns
  };

  Linear(const LayerContext& context, int64_t input_width, const std::vector<Output>& outputs,
         Options options);

  /// From the residual stream into a branch. TP splits its outputs.
  static Linear into_branch(const LayerContext& context, const std::vector<Output>& outputs,
                            Options options);

  /// And back. TP splits its `input_width` inputs, so each rank's result is a part of a sum.
  static Linear out_of_branch(const LayerContext& context, const std::string& name,
                              int64_t input_width, bool bias);

  int64_t input_width() const { return weight_->spec().shape.back(); }
  int64_t output_width() const { return weight_->spec().shape.front(); }

  /// `residual`, if defined, is added inside the GEMM.
  Tensor forward(const Tensor& x, const Tensor& residual = {}) const;

  /// `forward`, for a result that only a backward pass starts from. Its values may be unset.
  Tensor record_only(const Tensor& x, const Tensor& residual) const;

  /// The SwiGLU of `forward(x)`.
  Tensor forward_gated(const Tensor& x) const;

  /// `down.forward(forward_gated(x), residual)`. Where it pays, both passes do the SwiGLU in a
  /// GEMM. With `only_records`, the result is like `record_only`'s.
  Tensor forward_gated_into(const Linear& down, const Tensor& x, const Tensor& residual,
                            bool only_records) const;

  bool rounds_activations() const { return weight_->spec().quantisation.rounds_activations(); }

  /// Whether one skinny GEMM does this layer's work on x, besides an adapter's first GEMM.
  bool is_skinny(const Tensor& x) const;
  bool fits_skinny_swiglu() const {
    return output_width() % 16 == 0 &&
           (!weight_->is_packed() || weight_->spec().packing.rows == output_width());
  }

  /// Adds the adapter and the numerics to the options.
  Tensor forward_skinny(const Tensor& x, ops::cuda::SkinnyOptions options) const;

 private:
  bool is_plain() const {
    return !lora_ && !row_adapters() && bias_ == nullptr && !weight_->is_packed() &&
           weight_->spec().quantisation.format == ops::Quantisation::Format::kNone;
  }
  std::shared_ptr<const RowAdapters> row_adapters() const {
    return site_ ? ActiveAdapters::get() : nullptr;
  }
  Tensor unset_output(const Tensor& x) const { return x.new_empty({x.size(0), output_width()}); }
  bool learns() const { return at::GradMode::is_enabled() && !weight_->is_frozen(); }

  /// `low` is the adapter's reduction of x.
  void record(const Tensor& x, const Tensor& residual, const Tensor& low,
              const ops::Projection& product) const;

  ops::Numerics numerics_;
  Parameter* weight_;
  Parameter* bias_ = nullptr;
  std::optional<Lora> lora_;
  std::optional<size_t> site_;
};

}  // namespace inphase
