#include "parallel/lifeline.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace inphase {
namespace {

constexpr size_t kLongestCause = 2000;  // bytes, so that a line always fits the socket's buffer

/// Nothing if the connection ends first.
std::optional<std::string> read_line(int socket) {
  std::string line;
  std::array<char, kLongestCause> buffer{};
  while (!line.ends_with('\n')) {
    const ssize_t count = recv(socket, buffer.data(), buffer.size(), 0);
    if (count > 0) {
      line.append(buffer.data(), count);
    } else if (count == 0 || errno != EINTR) {
      return std::nullopt;
    }
  }
  line.pop_back();
  return line;
}

}  // namespace

class Lifeline::Watch {
 public:
  explicit Watch(std::map<int64_t, int> sockets) : sockets_(std::move(sockets)) {}

  void run() {
    listen();
    std::unique_lock lock(mutex_);
    is_listening_ = false;
    changed_.notify_all();
    changed_.wait(lock, [&] { return is_closed_ || !cause_.empty(); });
    if (!changed_.wait_for(lock, kGrace, [&] { return is_closed_; })) {
      std::fputs(("inphase: error: " + cause_ + "\n").c_str(), stderr);
      _exit(1);
    }
  }

  void report(std::string cause) {
    const std::scoped_lock lock(mutex_);
    if (!is_closed_ && cause_.empty()) {
      std::ranges::replace(cause, '\n', ' ');
      cause_ = cause.substr(0, kLongestCause);
      hang_up(cause_);
      changed_.notify_all();
    }
  }

  std::string cause(double seconds) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                      [&] { return !cause_.empty() || !is_listening_; });
    return cause_;
  }

  void close() {
    std::unique_lock lock(mutex_);
    if (!is_closed_ && cause_.empty()) {
      hang_up("");
    }
    is_closed_ = true;
    changed_.notify_all();
    changed_.wait(lock, [&] { return !is_listening_; });
  }

 private:
  /// Returns when a failure is known, when all peers have finished, or after `hang_up`.
  void listen() {
    std::vector<pollfd> peers;
    std::vector<int64_t> ranks;
    for (const auto& [rank, socket] : sockets_) {
      peers.push_back({.fd = socket, .events = POLLIN, .revents = 0});
      ranks.push_back(rank);
    }
    for (size_t unfinished = peers.size(); unfinished > 0;) {
      if (poll(peers.data(), peers.size(), /*timeout=*/-1) < 0) {
        continue;  // a signal came
      }
      for (size_t index = 0; index < peers.size(); ++index) {
        if (peers[index].revents == 0) {
          continue;
        }
        const std::string cause = read_line(peers[index].fd)
                                      .value_or("rank " + std::to_string(ranks[index]) +
                                                " has died, or its host cannot be reached");
        if (!cause.empty()) {
          report(cause);
          return;
        }
        peers[index].fd = -1;  // which `poll` ignores
        --unfinished;
      }
    }
  }

  /// Also wakes `listen`.
  void hang_up(const std::string& last_words) const {
    const std::string line = last_words + "\n";
    for (const auto& [rank, socket] : sockets_) {
      send(socket, line.data(), line.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      shutdown(socket, SHUT_RDWR);
    }
  }

  const std::map<int64_t, int> sockets_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string cause_;
  bool is_listening_ = true;
  bool is_closed_ = false;
};

Lifeline::Lifeline(const std::map<int64_t, int>& sockets)
    : watch_(std::make_shared<Watch>(sockets)) {
  std::thread([watch = watch_] { watch->run(); }).detach();
}

void Lifeline::report(const std::string& cause) const {
  watch_->report(cause);
}

std::string Lifeline::cause(double seconds) const {
  return watch_->cause(seconds);
}

void Lifeline::close() const {
  watch_->close();
}

}  // namespace inphase
