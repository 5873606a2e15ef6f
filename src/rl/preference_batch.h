#pragma once

#include "parallel/delivery.h"
#include "rl/preference_loss.h"
#include "rl/trainer.h"

namespace inphase {

/// One row of a set of preferences. Each reply's row begins with the prompt.
struct Preference {
  std::vector<Row> replies;  // the chosen and the rejected one; or for KTO, just one
  bool desirable = true;     // KTO's label
  double margin = 0;         // for a reward model
};

inline void to_json(Json& json, const Preference& preference) {
  json = Json::array({preference.replies, preference.desirable, preference.margin});
}

inline void from_json(const Json& json, Preference& preference) {
  preference = {json[0].get<std::vector<Row>>(), json[1].get<bool>(), json[2].get<double>()};
}

/// An example whose only target is predicted from the row's last token, where a reward model's
/// output is read.
Example scored_at_end(const Row& row);

/// Preferences that are trained or evaluated together, dealt out to the ranks of DP. All ranks make
/// the same calls.
class PreferenceBatch {
 public:
  /// Which of a batch's `count` preferences this replica must pass to the constructor.
  static std::vector<int64_t> places_to_read(const Mesh& mesh, const PreferenceOptions& options,
                                             int64_t count);

  PreferenceBatch(Trainer& trainer, const PreferenceOptions& options, std::vector<Preference> read,
                  int64_t count);

  /// The replies that this replica read and that training makes likelier, by their places.
  const Held<Example>& favoured() const { return favoured_; }
  int64_t count() const { return count_; }

  /// Float64 [this rank's preferences, 2], on the host. For KTO the second score is that of another
  /// row's reply to the same prompt.
  Tensor score(const Model& model) const;

  // `reference` holds the reference's scores, if the loss has one.
  Metrics evaluate(const std::optional<Tensor>& reference) const;
  Metrics update(const std::optional<Tensor>& reference, double lr);

 private:
  struct Packed {
    std::vector<Microbatch> microbatches;
    Sequences replies{{}};

    Tensor score(const Model& model) const;
  };

  Packed pack(std::vector<Example> examples);
  PreferenceTargets with_reference(const std::optional<Tensor>& reference) const;
  Metrics summarise(const Tensor& scores, const PreferenceTargets& targets) const;

  Trainer& trainer_;
  PreferenceOptions options_;
  int64_t count_;
  Held<Example> favoured_;
  Packed trained_;
  Packed mismatched_;  // for KTO's estimate of the KL
  PreferenceTargets targets_;
  double tokens_ = 0;  // over all ranks, with a pair's prompt counted twice
};

}  // namespace inphase
