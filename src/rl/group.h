#pragma once

#include <map>

#include "core/files.h"
#include "sample/request.h"

namespace inphase {

using Metrics = std::map<std::string, double>;

/// The result of scoring one sample.
struct Grade {
  double reward = 0;     // NaN if there is none; the sample is then left out of its group
  bool removed = false;  // masked out of the loss, though its reward still counts in its group
  std::vector<float> teacher_logprobs;  // none, or one for each token of the reply
  std::string extras;  // opaque caller data that must reach another rank or a checkpoint
};

/// One sequence to train on: a whole episode, or one segment of an episode that rewrote its
/// history.
struct Sample {
  Tokens prompt;
  Reply reply;
  int64_t member = 0;  // the episode's place in its group

  // For each token of the reply:
  std::vector<int32_t> versions;   // the policy version (step) that sampled the token
  std::vector<uint8_t> loss_mask;  // empty means that all are targets

  Grade grade;
};

/// The episodes sampled for one data row.
struct Group {
  int64_t id = 0;  // the row's position in the data order, counted over all epochs
  int64_t row = 0;
  Tokens prompt;
  int64_t max_new_tokens = 0;
  std::vector<Sample> samples;  // in order of member; none before sampling has begun

  /// The oldest policy version of any token, or `otherwise` if there are no tokens.
  int64_t oldest_version(int64_t otherwise) const;
  int64_t newest_version() const;
};

/// A group's rewards, and whether the dynamic filter keeps it.
struct Verdict {
  int64_t id = 0;
  std::vector<Grade> grades;  // one for each sample
  std::string drop_reason;    // empty if the group is kept
  Metrics counts;             // to be added to the step's metrics
};

// Serialisation for messages and checkpoints. Reading rejects lists of mismatched lengths.
void to_json(Json& json, const Reply& reply);
void from_json(const Json& json, Reply& reply);
void to_json(Json& json, const Group& group);
void from_json(const Json& json, Group& group);
void to_json(Json& json, const Verdict& verdict);
void from_json(const Json& json, Verdict& verdict);

/// Numbers as a binary value, in the machine's byte order.
template <typename T>
Json to_bytes(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const uint8_t*>(values.data());
  return Json::binary({first, first + values.size() * sizeof(T)});
}

template <typename T>
std::vector<T> from_bytes(const Json& json) {
  const std::vector<uint8_t>& bytes = json.get_binary();
  std::vector<T> values(bytes.size() / sizeof(T));
  std::copy_n(bytes.begin(), values.size() * sizeof(T), reinterpret_cast<uint8_t*>(values.data()));
  return values;
}

}  // namespace inphase
