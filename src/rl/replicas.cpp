#include "rl/replicas.h"

#include <algorithm>

namespace inphase {
namespace {

template <typename T>
Json to_bytes(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const uint8_t*>(values.data());
  return Json::binary({first, first + values.size() * sizeof(T)});
}

template <typename T>
std::vector<T> from_bytes(const Json& message) {
  const std::vector<uint8_t>& bytes = message.get_binary();
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(values.data()));
  return values;
}

Json to_message(const Rollout& share) {
  Json message = Json::array();
  for (size_t index = 0; index < share.replies.size(); ++index) {
    const Reply& reply = share.replies[index];
    message.push_back({to_bytes(reply.tokens), to_bytes(reply.logprobs), reply.truncated,
                       share.rewards[index], to_bytes(reply.routes)});
  }
  return message;
}

void append(const Json& message, Rollout& rollout) {
  for (const Json& entry : message) {
    rollout.replies.push_back({from_bytes<int32_t>(entry[0]), from_bytes<float>(entry[1]),
                               entry[2].get<bool>(), from_bytes<int16_t>(entry[4])});
    rollout.rewards.push_back(entry[3].get<double>());
  }
}

std::vector<double> no_rewards(const std::vector<int64_t>& prompts,
                               const std::vector<Reply>& /*replies*/) {
  return std::vector<double>(prompts.size());
}

double collect(Policy& policy, const SamplingOptions& options, const Judge& judge,
               Rollout& rollout) {
  // Sampling on a CPU leaves no core free for rewards.
  const auto method = policy.model->device().is_cuda() ? collect_overlapped : collect_in_turn;
  return method(policy.sampler, options, judge, rollout);
}

}  // namespace

double collect_everywhere(Policy& policy, SamplingOptions options, const Judge& judge,
                          Rollout& rollout) {
  const Mesh& mesh = policy.model->mesh();
  if (mesh.world.size() == 1) {
    return collect(policy, options, judge, rollout);
  }
  const auto first_prompt = [&](int64_t replica) {
    return ceil_div(std::ssize(rollout.prompts) * replica, mesh.replicas.size());
  };
  options.first_prompt = first_prompt(mesh.replicas.rank());
  Rollout share = {.prompts = {rollout.prompts.begin() + options.first_prompt,
                               rollout.prompts.begin() + first_prompt(mesh.replicas.rank() + 1)}};

  // A failed reward first stops its replica's sampling, which keeps those ranks in step.
  std::exception_ptr failure;
  const auto own_rewards = [&](std::vector<int64_t> prompts, const std::vector<Reply>& replies) {
    for (int64_t& prompt : prompts) {
      prompt += options.first_prompt;
    }
    try {
      return judge.rewards(prompts, replies);
    } catch (const std::exception&) {
      failure = std::current_exception();
      throw Interrupted();
    }
  };
  const bool leads = mesh.tp.is_first() && mesh.pp.is_first();
  Judge own_judge = {no_rewards, judge.should_stop};
  if (leads) {
    own_judge.rewards = own_rewards;
  }

  double seconds = 0;
  {
    const Gathered weights(policy.model->parameters().all());
    try {
      seconds = collect(policy, options, own_judge, share);
    } catch (const Interrupted&) {
      failure = failure ? failure : std::current_exception();
    } catch (const InputError&) {
      failure = std::current_exception();
    }
    serve_other_samplers(*policy.model);
  }
  if (mesh.layout.fsdp) {
    policy.sampler.release();
  }
  mesh.together([&] {
    if (failure) {
      std::rethrow_exception(failure);
    }
  });
  for (const Json& message : mesh.world.share(leads ? to_message(share) : Json::array())) {
    append(message, rollout);
  }
  return seconds;
}

std::vector<Reply> generate_everywhere(Policy& policy, std::vector<Prompt> prompts,
                                       const SamplingOptions& options,
                                       const std::function<bool()>& should_stop) {
  if (policy.model->mesh().world.size() == 1) {
    return policy.sampler.generate(prompts, options, should_stop);
  }
  Rollout rollout = {.prompts = std::move(prompts)};
  collect_everywhere(policy, options, {no_rewards, should_stop}, rollout);
  return std::move(rollout.replies);
}

}  // namespace inphase
