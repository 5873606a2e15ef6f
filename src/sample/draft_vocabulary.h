#pragma once

#include "models/model.h"
#include "sample/sequence.h"

namespace inphase {

/// The tokens among which the MTP head guesses. Reading the whole LM head for each guess would take
/// longer than the MTP layer does. So of a large vocabulary, it keeps a copy of the rows of the
/// tokens that were seen lately, and then of the lowest ids, which BPE gives to common tokens.
class DraftVocabulary {
 public:
  static constexpr int64_t kTokens = 32768;

  explicit DraftVocabulary(const Model& model) : model_(model) {}

  /// Before each speculative step, and outside its graph. Now and then it chooses anew.
  void follow(const std::vector<Sequence*>& sequences);

  /// Int32 [rows]: the likeliest token for each row of the head's output.
  Tensor likeliest(const Tensor& hidden) const;

 private:
  const Model& model_;
  int64_t steps_ = 0;
  std::vector<int64_t> last_seen_;  // for each token, a step, or -1
  Tensor ids_;
  Tensor weight_;
};

}  // namespace inphase
