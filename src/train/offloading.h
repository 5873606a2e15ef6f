#pragma once

#include "models/model.h"

// Training state that lives in the host's memory, and visits the GPU when it is needed.
namespace inphase {

/// How much of each kind of state is offloaded, from 0 to 1.
struct HostShares {
  double optimizer = 0;  // the moments, and the masters' low bits
  double gradients = 0;  // of the blocks' matrices
  double reference = 0;  // its weights
};

/// Of `parameters`, the matrices that make up `share` of all its matrices' owned elements.
Unit share_of_matrices(Unit parameters, double share);

/// The same, but as far as possible the smallest, which can visit the GPU in the least room.
Unit smallest_matrices(Unit parameters, double share);

/// Whether a matrix's optimizer state comes ahead of the update, if it is offloaded and there is
/// room. That of the largest would hold up the bus for too long.
bool may_visit(const Parameter& parameter);

/// The parameters that training changes.
Unit trained(Unit parameters);

/// Marks the gradients that accumulate on the host. Refuses a model on several ranks.
void mark_offloaded_gradients(Model& model, double share);

/// The same, and allocates them.
void offload_gradients(Model& model, double share);

/// Roughly what the bus can bring during a block's backward pass, besides the block's gradients.
int64_t spare_traffic(const Block& block, int64_t rows);

/// Moves offloaded gradients through the GPU during backward passes. Each is fetched some
/// blocks ahead of its own, and has as many blocks' time to go back.
class GradientTraffic {
 public:
  /// Sends off the gradients that earlier passes left on the GPU.
  explicit GradientTraffic(const std::vector<Block>& blocks);

  /// Call before each backward pass, and before each of its blocks.
  void before_pass();
  void before_block(int64_t place) const;

  /// The update comes after the last microbatch. So that one's gradients stay on the GPU, as far as
  /// `has_room` says that the activations have made way for them.
  void after_block(int64_t place, bool is_last_microbatch, bool has_room);

  /// The most memory that such gradients take on the GPU at once.
  static int64_t transient_bytes(const std::vector<Block>& blocks);

 private:
  const std::vector<Block>& blocks_;
  int64_t lead_;                               // in blocks
  std::deque<std::vector<Transfer>> leaving_;  // by block
};

/// AdamW for tensors of which some are on the host. Each goes in pieces: while one is updated, the
/// next arrives and the one before goes back.
class StreamedAdamW {
 public:
  void add(const ops::MasterWeights& weights, const ops::Moments& moments, const Tensor& grad,
           const kernels::AdamWStep& step);

  /// Returns once the host's tensors are up to date.
  void run();

 private:
  struct Piece;

  struct Update {
    std::array<Tensor, 5> tensors;  // weights, low bits, mean, square, gradient
    kernels::AdamWStep step;
  };

  std::vector<Update> updates_;
};

/// Keeps a share of a fixed model's weights on the host, except while a `Visit` lives. A run's
/// reference visits only while there are no gradients, which are twice its size.
class ParkedWeights {
 public:
  ParkedWeights() = default;

  /// Weights that the model shares with `other` stay where they are. A visit takes the room of
  /// `other`'s visiting state.
  ParkedWeights(Model& model, const Model& other, double share);

  /// The weights arrive in the order of their use, and each block waits only for its own.
  class Visit {
   public:
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

    /// For whatever uses the weights other than by running the model.
    void await() const;

    /// Copies the weights to the host, after they were changed.
    void keep_changes() const;

   private:
    friend class ParkedWeights;
    explicit Visit(const ParkedWeights& weights);

    const ParkedWeights& weights_;
  };

  Visit visit() const { return Visit(*this); }

 private:
  std::vector<std::pair<Parameter*, Tensor>> parked_;
  VisitingState* of_other_ = nullptr;
};

}  // namespace inphase
