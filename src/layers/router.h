#pragma once

#include "layers/context.h"
#include "ops/batch.h"

namespace inphase {

struct RouterOptions {
  enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

  int64_t experts = 0;
  int64_t per_token = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool normalise = true;  // a token's weights add up to `scale`
  double scale = 1;

  bool logit_bias = false;
  bool selection_bias = false;  // added to the scores for the choice, but not for the weights

  // These follow the MoE layer's name.
  const char* name = ".gate";
  const char* selection_bias_name = ".gate.e_score_correction_bias";

  /// Group-limited routing: experts come from the `kept_groups` groups with the largest sum of
  /// their top two scores.
  int64_t groups = 1;
  int64_t kept_groups = 1;

  /// If not 0, hash routing: a table with this many rows maps each token id to its experts.
  int64_t hashed_vocabulary = 0;

  /// The config asks for transformers' balance loss, with this weight. That loss pools the tokens
  /// of all layers, and takes the softmax of the logits whatever the scoring.
  bool pooled_balance = false;
  double configured_balance_coef = 0;
};

/// Each [rows, experts per token].
struct Routes {
  Tensor choices;  // int64
  Tensor weights;  // float32
};

/// Top-k routing in float32. Ties go to the lower expert index, and no token is dropped.
class Router {
 public:
  Router(const LayerContext& context, const std::string& moe_name, int64_t layer,
         const RouterOptions& options);

  Routes forward(const Tensor& x, const ops::Batch& batch) const;

  /// Auxiliary-loss-free balancing: shifts the selection bias towards underloaded experts. `load`
  /// covers a whole step, as `ops::Routing` describes.
  void update_bias(const Tensor& load, double rate) const;

 private:
  Tensor logits(const Tensor& x) const;
  Tensor score(const Tensor& logits) const;
  Routes route(const Tensor& logits, const ops::Batch& batch) const;
  Tensor choose(const Tensor& scores, const ops::Batch& batch) const;
  Tensor weigh(const Tensor& logits, const Tensor& scores, const Tensor& choices) const;
  Tensor balanced_probabilities(const Tensor& logits, const Tensor& scores) const;

  /// Adds three rows for this layer: how often each expert was chosen, the sum of its
  /// probabilities, and how often it was among the most probable.
  void add_load(const Tensor& probabilities, const Tensor& choices, const ops::Batch& batch) const;
  Tensor attach_balance_loss(const Tensor& weights, const Tensor& probabilities,
                             const ops::Batch& batch) const;

  RouterOptions options_;
  int64_t layer_;
  ops::Numerics numerics_;
  Parameter* weight_;
  Parameter* logit_bias_ = nullptr;
  Parameter* bias_ = nullptr;
  Parameter* table_ = nullptr;
};

}  // namespace inphase
