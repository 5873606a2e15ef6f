#include "rl/group.h"

#include <algorithm>
#include <limits>

#include "core/error.h"

namespace inphase {
namespace {

Json write_sample(const Sample& sample, const Group& group) {
  Json json = {{"reply", sample.reply},
               {"member", sample.member},
               {"versions", to_bytes(sample.versions)},
               {"loss_mask", to_bytes(sample.loss_mask)},
               {"grade", sample.grade}};
  if (sample.prompt != group.prompt) {
    json["prompt"] = to_bytes(sample.prompt);
  }
  if (sample.images != group.images) {
    json["images"] = sample.images;
  }
  for (const auto& [first_token, tokens, grammar] : sample.constraints) {
    const Json text = grammar == group.grammar ? Json() : Json(grammar);
    json["constraints"].push_back(Json::array({first_token, tokens, text}));
  }
  return json;
}

Sample read_sample(const Json& json, const Group& group) {
  Sample sample = {
      .prompt = json.contains("prompt") ? from_bytes<int32_t>(json["prompt"]) : group.prompt,
      .reply = json.at("reply").get<Reply>(),
      .member = json.at("member").get<int64_t>(),
      .versions = from_bytes<int32_t>(json.at("versions")),
      .loss_mask = from_bytes<uint8_t>(json.at("loss_mask")),
      .grade = json.at("grade").get<Grade>(),
      .images = json.value("images", group.images),
  };
  for (const Json& entry : json.value("constraints", Json::array())) {
    sample.constraints.push_back(
        {entry.at(0).get<int64_t>(), entry.at(1).get<int64_t>(),
         entry.at(2).is_null() ? group.grammar : entry.at(2).get<std::string>()});
  }
  sample.validate();
  return sample;
}

}  // namespace

void Sample::validate() const {
  const size_t tokens = reply.tokens.size();
  for (const size_t size :
       {reply.logprobs.size(), versions.size(), loss_mask.size(), grade.teacher_logprobs.size()}) {
    require(size == 0 || size == tokens, "a reply of ", tokens, " tokens has ", size,
            " values for them");
  }
  require(!prompt.empty(), "a sample has no prompt");
  int64_t end = 0;
  for (const Constraint& constraint : constraints) {
    require(constraint.first_token >= end && constraint.tokens >= 0 &&
                constraint.tokens <= std::ssize(reply.tokens) - constraint.first_token,
            "a sample's constrained tokens overlap, or lie outside its reply");
    end = constraint.first_token + constraint.tokens;
  }
}

int64_t Group::oldest_version(int64_t otherwise) const {
  for (const Sample& sample : samples) {
    if (!sample.versions.empty()) {
      otherwise = std::min<int64_t>(otherwise, sample.versions.front());
    }
  }
  return otherwise;
}

int64_t Group::newest_version() const {
  int64_t newest = 0;
  for (const Sample& sample : samples) {
    if (!sample.versions.empty()) {
      newest = std::max<int64_t>(newest, sample.versions.back());
    }
  }
  return newest;
}

void to_json(Json& json, const Reply& reply) {
  json = {{"tokens", to_bytes(reply.tokens)},
          {"logprobs", to_bytes(reply.logprobs)},
          {"truncated", reply.truncated},
          {"routes", to_bytes(reply.routes)},
          {"ended", reply.ended},
          {"drafted", reply.drafted},
          {"accepted", reply.accepted}};
}

void from_json(const Json& json, Reply& reply) {
  reply = {from_bytes<int32_t>(json.at("tokens")), from_bytes<float>(json.at("logprobs")),
           json.at("truncated").get<bool>(),       from_bytes<int16_t>(json.at("routes")),
           json.at("ended").get<bool>(),           json.at("drafted").get<int64_t>(),
           json.at("accepted").get<int64_t>()};
}

void to_json(Json& json, const Grade& grade) {
  json = {{"reward", grade.reward},
          {"removed", grade.removed},
          {"teacher_logprobs", to_bytes(grade.teacher_logprobs)},
          {"notes", grade.extras}};
  if (grade.repetitive) {
    json["repetitive"] = true;
  }
}

void from_json(const Json& json, Grade& grade) {
  const Json& reward = json.at("reward");  // JSON's text has null for NaN
  grade = {reward.is_null() ? std::numeric_limits<double>::quiet_NaN() : reward.get<double>(),
           json.at("removed").get<bool>(), from_bytes<float>(json.at("teacher_logprobs")),
           json.at("notes").get<std::string>(), json.contains("repetitive")};
}

void to_json(Json& json, const Sample& sample) {
  json = write_sample(sample, {});
}

void from_json(const Json& json, Sample& sample) {
  sample = read_sample(json, {});
}

void to_json(Json& json, const Group& group) {
  Json samples = Json::array();
  for (const Sample& sample : group.samples) {
    samples.push_back(write_sample(sample, group));
  }
  json = {{"id", group.id},
          {"row", group.row},
          {"prompt", to_bytes(group.prompt)},
          {"max_new_tokens", group.max_new_tokens},
          {"samples", std::move(samples)}};
  if (!group.images.empty()) {
    json["images"] = group.images;
  }
  if (!group.grammar.empty()) {
    json["grammar"] = group.grammar;
  }
}

void from_json(const Json& json, Group& group) {
  group = {json.at("id").get<int64_t>(), json.at("row").get<int64_t>(),
           from_bytes<int32_t>(json.at("prompt")), json.at("max_new_tokens").get<int64_t>()};
  group.images = json.value("images", Images());
  group.grammar = json.value("grammar", "");
  for (const Json& sample : json.at("samples")) {
    group.samples.push_back(read_sample(sample, group));
  }
}

}  // namespace inphase
