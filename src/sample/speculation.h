#pragma once

#include "sample/decoder.h"

namespace inphase {

/// The options with their speculation as this model will do it. Refuses what that cannot go with.
SamplingOptions settle_speculation(const Model& model, SamplingOptions options);

/// One pass over each sequence's latest token and a draft of its next ones. Every token is sampled
/// from the model with the draw that a plain step would use, and a draft only decides how many of
/// them stand. So the replies are those of plain steps.
///
/// Without decode kernels, a failed draft sends the recurrent state back to a copy from before the
/// pass. The tokens that did stand are then its lag, and the next pass reads them again. With no
/// drafts, a pass leaves no lag.
void speculate(const Model& model, Decoder& decoder, Scheduler& scheduler,
               std::vector<Sequence*> sequences, const SamplingOptions& options, bool with_drafts);

}  // namespace inphase
