#pragma once

#include "models/model.h"
#include "sample/sequence.h"

namespace inphase {

/// The reduced vocabulary from which the MTP head drafts. Reading the whole LM head would take
/// longer than the MTP layer itself. So for a large vocabulary this copies the rows of recently
/// seen tokens, and fills up with the lowest ids, which BPE gives to common tokens.
class DraftVocabulary {
 public:
  static constexpr int64_t kTokens = 32768;

  explicit DraftVocabulary(const Model& model) : model_(model) {}

  /// Periodically reselects the tokens. Call before each speculative step, outside its CUDA graph.
  void follow(const std::vector<Sequence*>& sequences);

  /// Int32 [rows]: the likeliest token for each row of the head's output.
  Tensor likeliest(const Tensor& hidden) const;

 private:
  const Model& model_;
  int64_t steps_ = 0;
  std::vector<int64_t> last_seen_;  // the step that last saw each token, or -1
  Tensor ids_;
  Tensor weight_;
};

}  // namespace inphase
