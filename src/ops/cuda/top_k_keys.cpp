#include "ops/top_k_keys.h"

#include "kernels/top_k_attention.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

kernels::Output rows_of(const Tensor& vectors) {
  return output(vectors.view({-1, vectors.size(2)}));
}

kernels::Input vectors_of(const Tensor& vectors) {
  return input(vectors.view({-1, vectors.size(2)}));
}

kernels::Bf16* weights_of(const Tensor& weights) {
  return reinterpret_cast<kernels::Bf16*>(pointer<at::BFloat16>(weights));
}

int width_of(const Tensor& vectors) {
  return narrow_int(vectors.size(2));
}

kernels::WeightedVectors describe(const WeightedVectors& term) {
  if (!term.weights.defined()) {
    return {};
  }
  return {weights_of(term.weights), vectors_of(term.vectors), width_of(term.vectors)};
}

class KernelGemms : public TopKGemms {
 public:
  KernelGemms(const TopKKeys& all, QueryTile tile, int64_t heads)
      : like_(all.first),
        keys_{.first = input(all.first),
              .second = input(all.second),
              .first_rows = narrow_int(all.first.size(0)),
              .picks = pointer<int32_t>(tile(all.picks)),
              .used = pointer<int32_t>(tile(all.used)),
              .queries = narrow_int(tile.count),
              .per_query = narrow_int(all.picks.size(1)),
              .heads = narrow_int(heads)} {}

  Tensor score(const Tensor& vectors) const override {
    Tensor scores = empty_weights(at::kFloat);
    kernels::score_picks(keys_, vectors_of(vectors), width_of(vectors), pointer(scores), stream());
    return scores;
  }

  Softmax softmax(const Tensor& scores, float scale, const Tensor& sinks) const override {
    Softmax result = {empty_weights(), empty(scores, {keys_.queries, keys_.heads})};
    kernels::softmax_of_picks(keys_, pointer(scores), scale, pointer(sinks),
                              weights_of(result.probabilities), pointer(result.log_sums), stream());
    return result;
  }

  Tensor restore_probabilities(const Tensor& queries, float scale,
                               const Tensor& log_sums) const override {
    Tensor probabilities = empty_weights();
    kernels::restore_probabilities(keys_, vectors_of(queries), width_of(queries), scale,
                                   pointer(log_sums), weights_of(probabilities), stream());
    return probabilities;
  }

  Tensor dot(const Tensor& a, const Tensor& b) const override {
    Tensor dots = empty(a, {keys_.queries, keys_.heads}, at::kFloat);
    kernels::dot_vectors(keys_, vectors_of(a), vectors_of(b), width_of(a), pointer(dots), stream());
    return dots;
  }

  Tensor score_gradients(const Tensor& d_output, float scale, const Tensor& probabilities,
                         const Tensor& d_sums) const override {
    Tensor d_scores = empty_weights();
    kernels::score_gradients(keys_, vectors_of(d_output), width_of(d_output), scale,
                             weights_of(probabilities), pointer(d_sums), weights_of(d_scores),
                             stream());
    return d_scores;
  }

  void mix(const Tensor& weights, const Tensor& mixed) const override {
    kernels::mix_picks(keys_, weights_of(weights), width_of(mixed), rows_of(mixed), stream());
  }

  void spread(const WeightedVectors& a, const WeightedVectors& b,
              const Tensor& sums) const override {
    kernels::spread_to_picks(keys_, describe(a), describe(b), pointer(sums), stream());
  }

 private:
  Tensor empty_weights(at::ScalarType dtype = at::kBFloat16) const {
    return empty(like_, {keys_.queries, keys_.heads, keys_.per_query}, dtype);
  }

  Tensor like_;
  kernels::TopKKeys keys_;
};

}  // namespace

std::unique_ptr<TopKGemms> top_k_gemms(const TopKKeys& keys, QueryTile tile, int64_t heads) {
  return std::make_unique<KernelGemms>(keys, tile, heads);
}

}  // namespace inphase::ops::cuda
