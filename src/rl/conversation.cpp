#include "rl/conversation.h"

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

/// Runs on the sampling thread. Every few decode steps, the first rank sends each request to the
/// replica of its episode, and gets the answers.
class Responder {
 public:
  Responder(Policy& policy, const SamplingOptions& options, Mailbox& mailbox)
      : model_(policy.sampler.model()), mailbox_(mailbox), sampler_(policy.sampler, options) {}

  double run() {
    std::vector<Answer> answers;
    for (;;) {
      mesh().together([&] { mailbox_.rethrow_failure(); });
      const std::vector<Json> messages = mesh().world.exchange(messages_to_send(answers));
      deliver_answers(messages);
      if (messages.front()["episodes"] == 0) {
        sampler_.settle();
        return cached_share();
      }
      answers.clear();
      try {
        submit_turns(messages.front());
        answers =
            sampler_.run(mesh().ep.size() > 1 ? Lockstep::kWindowSteps : kStepsBetweenExchanges);
      } catch (const InputError&) {
        mailbox_.hold_failure();
      }
      serve_other_samplers(model_, /*graphs=*/false);  // for one window, too short to capture
    }
  }

 private:
  const Mesh& mesh() const { return model_.mesh(); }

  std::vector<Json> messages_to_send(const std::vector<Answer>& answers) {
    std::vector<Json> messages(mesh().world.size());
    if (mesh().world.is_first()) {
      const Requests requests = mailbox_.take_requests(/*waits=*/unanswered_ == 0);
      unanswered_ += std::ssize(requests.turns);
      std::vector<Json> by_replica(mesh().replicas.size(), Json::array());
      for (const auto& [id, prompt] : requests.turns) {
        asked_tokens_ += std::ssize(prompt.tokens);
        by_replica[id.episode % mesh().replicas.size()].push_back(
            Json::array({id.episode, id.number, to_bytes(prompt.tokens), prompt.max_new_tokens,
                         prompt.images, prompt.grammar}));
      }
      for (int64_t rank = 0; rank < std::ssize(messages); ++rank) {
        messages[rank] = {{"episodes", requests.episodes},
                          {"turns", by_replica[rank / mesh().tp.size() % mesh().replicas.size()]}};
      }
    }
    for (const auto& [id, reply] :
         leads_replica(mesh()) ? std::span(answers) : std::span<const Answer>()) {
      messages.front()["answers"].push_back(Json::array({id.episode, id.number, reply}));
    }
    return messages;
  }

  void deliver_answers(const std::vector<Json>& messages) {
    for (const Json& message : messages) {
      if (!message.contains("answers")) {
        continue;
      }
      for (const Json& answer : message["answers"]) {
        mailbox_.post(Answer{id_of(answer), answer[2].get<Reply>()});
        --unanswered_;
      }
    }
  }

  void submit_turns(const Json& message) {
    const int64_t episodes = ceil_div(message["episodes"].get<int64_t>(), mesh().replicas.size());
    for (const Json& entry : message["turns"]) {
      Turn turn = {id_of(entry), {from_bytes<int32_t>(entry[2]), entry[3].get<int64_t>()}};
      entry[4].get_to(turn.prompt.images);
      entry[5].get_to(turn.prompt.grammar);
      sampler_.submit(std::move(turn), episodes);
    }
  }

  static TurnId id_of(const Json& entry) {
    return {entry[0].get<int64_t>(), entry[1].get<int64_t>()};
  }

  double cached_share() const {
    const Tensor sums =
        at::tensor({leads_replica(mesh()) ? sampler_.prefill_tokens() : 0, asked_tokens_});
    mesh().world.sum_on_host(sums);
    const auto asked = sums[1].item<double>();
    return asked == 0 ? 0 : std::max(1 - sums[0].item<double>() / asked, 0.0);
  }

  const Model& model_;
  Mailbox& mailbox_;
  TurnSampler sampler_;

  // On the first rank:
  int64_t unanswered_ = 0;
  int64_t asked_tokens_ = 0;
};

}  // namespace

double converse(Policy& policy, const SamplingOptions& options, const Conversation& conversation,
                const std::function<bool()>& should_stop) {
  const Mesh& mesh = policy.sampling_mesh();
  const SamplingWeights weights(policy);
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
