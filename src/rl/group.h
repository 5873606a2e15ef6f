#pragma once

#include "core/files.h"
#include "parallel/metrics.h"
#include "sample/request.h"

namespace inphase {

/// The result of scoring one sample.
struct Grade {
  double reward = 0;     // NaN if there is none; the sample is then left out of its group
  bool removed = false;  // masked out of the loss, though its reward still counts in its group
  std::vector<float> teacher_logprobs;  // none, or one for each token of the reply
  std::string extras;       // opaque caller data that must reach another rank or a checkpoint
  bool repetitive = false;  // only for the metrics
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
  Images images;                        // of the prompt and the reply together
  std::vector<Constraint> constraints;  // by their places in the reply

  /// Refuses lists of mismatched lengths, and an empty prompt.
  void validate() const;
};

/// The episodes sampled for one data row. Only the ranks of one replica, its holder, have more of
/// it than its id and its row.
struct Group {
  static constexpr int64_t kNoHolder = -1;  // its row has not been read yet

  int64_t id = 0;  // the row's position in the data order, counted over all epochs
  int64_t row = 0;
  Tokens prompt;
  int64_t max_new_tokens = 0;
  std::vector<Sample> samples;  // in order of member; none before sampling has begun
  int64_t holder = 0;
  Images images;  // of the prompt
  std::string grammar;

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
void to_json(Json& json, const Grade& grade);
void from_json(const Json& json, Grade& grade);
void to_json(Json& json, const Sample& sample);
void from_json(const Json& json, Sample& sample);
void to_json(Json& json, const Group& group);
void from_json(const Json& json, Group& group);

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
