#include "rl/conversation.h"

#include <c10/util/ScopeExit.h>

#include <condition_variable>

#include "rl/replicas.h"
#include "rl/sampling_thread.h"
#include "sample/cached_pass.h"
#include "sample/turn_sampler.h"

namespace inphase {
namespace {

constexpr int64_t kStepsBetweenExchanges = 4;

/// Passes requests and answers between the caller's thread and the sampling thread.
class Mailbox {
 public:
  void post(Requests requests) {
    const std::scoped_lock lock(mutex_);
    std::ranges::move(requests.turns, std::back_inserter(requests_.turns));
    requests_.episodes = requests.episodes;
    changed_.notify_one();
  }

  /// With `waits`, blocks briefly if there is nothing to take.
  Requests take_requests(bool waits) {
    std::unique_lock lock(mutex_);
    if (waits) {
      changed_.wait_for(lock, kStopPollInterval, [&] {
        return !requests_.turns.empty() || requests_.episodes == 0 || failure_;
      });
    }
    return {std::exchange(requests_.turns, {}), requests_.episodes};
  }

  void post(Answer answer) {
    const std::scoped_lock lock(mutex_);
    answers_.push_back(std::move(answer));
  }

  /// Returns a few at a time, so early episodes can send new requests while later ones wait.
  std::vector<Answer> take_answers() {
    constexpr size_t kMostAnswers = 16;
    const std::scoped_lock lock(mutex_);
    std::vector<Answer> taken;
    for (; !answers_.empty() && taken.size() < kMostAnswers; answers_.pop_front()) {
      taken.push_back(std::move(answers_.front()));
    }
    return taken;
  }

  /// Stores the current exception until all ranks can stop together.
  void hold_failure() {
    const std::scoped_lock lock(mutex_);
    failure_ = failure_ ? failure_ : std::current_exception();
    changed_.notify_one();
  }

  void rethrow_failure() {
    const std::scoped_lock lock(mutex_);
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Requests requests_ = {.episodes = 1};  // nonzero until the first post, so the sampler waits
  std::deque<Answer> answers_;
  std::exception_ptr failure_;
};

/// Runs on the sampling thread. Ranks exchange requests and answers every few decode steps.
class Responder {
 public:
  Responder(Policy& policy, const SamplingOptions& options, Mailbox& mailbox)
      : model_(*policy.model), mailbox_(mailbox), sampler_(policy.sampler, options) {}

  double run() {
    std::vector<Answer> answers;
    for (;;) {
      mesh().together([&] { mailbox_.rethrow_failure(); });
      const std::vector<Json> messages = mesh().world.share(own_message(answers));
      deliver_answers(messages);
      if (messages.front()["episodes"] == 0) {
        sampler_.settle();
        return cached_share(messages);
      }
      answers.clear();
      try {
        submit_turns(messages.front());
        answers = sampler_.run(kStepsBetweenExchanges);
      } catch (const InputError&) {
        mailbox_.hold_failure();
      }
      serve_other_samplers(model_);
    }
  }

 private:
  const Mesh& mesh() const { return model_.mesh(); }

  Json own_message(const std::vector<Answer>& answers) {
    Json message = {{"answers", Json::array()}, {"turns", Json::array()}, {"prefilled", 0}};
    if (leads_replica(mesh())) {
      message["prefilled"] = sampler_.prefill_tokens();
      for (const auto& [id, reply] : answers) {
        message["answers"].push_back(Json::array({id.episode, id.number, reply}));
      }
    }
    if (mesh().world.is_first()) {
      const Requests requests = mailbox_.take_requests(/*waits=*/unanswered_ == 0);
      message["episodes"] = requests.episodes;
      for (const auto& [id, prompt] : requests.turns) {
        message["turns"].push_back(
            Json::array({id.episode, id.number, to_bytes(prompt.tokens), prompt.max_new_tokens}));
      }
    }
    return message;
  }

  void deliver_answers(const std::vector<Json>& messages) {
    if (!mesh().world.is_first()) {
      return;
    }
    unanswered_ += std::ssize(messages.front()["turns"]);
    for (const Json& message : messages) {
      for (const Json& answer : message["answers"]) {
        mailbox_.post(Answer{id_of(answer), answer[2].get<Reply>()});
        --unanswered_;
      }
    }
  }

  void submit_turns(const Json& message) {
    const RankGroup& replicas = mesh().replicas;
    const int64_t episodes = ceil_div(message["episodes"].get<int64_t>(), replicas.size());
    for (const Json& entry : message["turns"]) {
      Turn turn = {id_of(entry), {from_bytes<int32_t>(entry[2]), entry[3].get<int64_t>()}};
      asked_tokens_ += std::ssize(turn.prompt.tokens);
      if (turn.id.episode % replicas.size() == replicas.rank()) {
        sampler_.submit(std::move(turn), episodes);
      }
    }
  }

  static TurnId id_of(const Json& entry) {
    return {entry[0].get<int64_t>(), entry[1].get<int64_t>()};
  }

  double cached_share(const std::vector<Json>& messages) const {
    double prefilled = 0;
    for (const Json& message : messages) {
      prefilled += message["prefilled"].get<double>();
    }
    return asked_tokens_ == 0 ? 0
                              : std::max(1 - prefilled / static_cast<double>(asked_tokens_), 0.0);
  }

  const Model& model_;
  Mailbox& mailbox_;
  TurnSampler sampler_;
  int64_t unanswered_ = 0;  // on the first rank
  int64_t asked_tokens_ = 0;
};

}  // namespace

double converse(Policy& policy, const SamplingOptions& options, const Conversation& conversation,
                const std::function<bool()>& should_stop) {
  const Mesh& mesh = policy.model->mesh();
  const auto release = c10::make_scope_exit([&] {
    if (mesh.layout.fsdp) {
      policy.sampler.release();
    }
  });
  const Gathered weights(policy.model->parameters().all());
  Mailbox mailbox;
  std::future<double> sampling = start_sampling_thread(
      policy.model->device(), [&] { return Responder(policy, options, mailbox).run(); });
  // The first rank already blocks in `conversation`.
  const auto patience = mesh.world.is_first() ? std::chrono::milliseconds(0) : kStopPollInterval;
  try {
    while (sampling.wait_for(patience) != std::future_status::ready) {
      if (should_stop && should_stop()) {
        throw Interrupted();
      }
      if (mesh.world.is_first()) {
        mailbox.post(conversation(mailbox.take_answers()));
      }
    }
  } catch (...) {
    mailbox.hold_failure();
  }
  const double cached_share = sampling.get();
  mesh.together([&] { mailbox.rethrow_failure(); });
  return cached_share;
}

}  // namespace inphase
