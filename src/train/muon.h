#pragma once

#include <span>

#include "layers/parameter.h"

// Muon (Jordan et al., 2024) updates a matrix by its orthogonalised momentum. The constants are
// those of torch.optim.Muon.
namespace inphase {

struct MuonOptions {
  double momentum{};

  /// Scales each update to the size of a typical one of AdamW, so that one learning rate serves
  /// both. Otherwise only a tall matrix is scaled, by the root of its aspect ratio.
  bool matches_adamw{};
};

/// The number of equally tall matrices in a section, which are orthogonalised one by one.
using MatrixCount = std::function<int64_t(const Section& section)>;

/// Whether Muon updates this parameter. Embeddings, heads and whatever stays in float32 get AdamW.
inline bool is_hidden_matrix(const ParameterSpec& spec) {
  return spec.is_matrix() && !spec.of_vocabulary && !spec.sections.front().holds_biases();
}

/// Orthogonalising needs a whole matrix, of which each replica owns only some rows. So the
/// parameters are taken in rounds, in which each replica collects one of them and works on it.
class Muon {
 public:
  Muon(MuonOptions options, MatrixCount matrices_in)
      : options_(options), matrices_in_(std::move(matrices_in)) {}

  /// `momentum` is shaped like the parameter's owned rows, and may be on the host.
  void add(Parameter& parameter, Tensor momentum);

  /// Updates the owned rows. `Parameter::publish` must follow. All ranks must call it.
  void update(double lr, double weight_decay, double grad_scale) const;

 private:
  struct Entry {
    Parameter* parameter;
    Tensor momentum;
    std::vector<int64_t> matrices;  // of each section
  };

  Tensor advance_momentum(const Entry& entry, double grad_scale) const;
  Tensors orthogonalise_round(std::span<const Entry> round, Tensors directions) const;
  void orthogonalise(const Entry& entry, const Tensor& direction) const;
  void orthogonalise_stack(const Tensor& stack, int64_t rows_each) const;

  MuonOptions options_;
  MatrixCount matrices_in_;

  // Each list's parameters have the same replicas, and are sorted so that a round's work is even.
  std::vector<Entry> unsharded_;
  std::vector<Entry> dense_;
  std::vector<Entry> of_experts_;
};

}  // namespace inphase
