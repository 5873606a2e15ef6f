#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>

namespace inphase {

/// Ends this process soon after any rank has failed or died.
///
/// A rank that waits in an NCCL collective cannot be told so by an exception, and a launcher knows
/// only of its own host. So each rank holds a TCP connection to the first, which a thread watches
/// without touching CUDA or Python. A connection carries at most one line each way: an empty one
/// from a rank that has finished, or else the cause of a failure. One that closes without a line
/// means a death. The first rank passes a cause on to all.
class Lifeline {
 public:
  /// From the news of a failure to the forced exit. A rank that can unwind does so meanwhile.
  static constexpr std::chrono::seconds kGrace{5};

  /// `sockets` has a connected descriptor for each peer's rank. They stay the caller's, and must
  /// be open until `close`. Destruction leaves the thread running, to bound the process's exit.
  explicit Lifeline(const std::map<int64_t, int>& sockets);

  /// Tells the other ranks of a failure, unless one is known, and starts the grace period.
  void report(const std::string& cause) const;

  /// The first failure that is known within `seconds`, or nothing.
  std::string cause(double seconds) const;

  /// Tells the others that this rank has finished, and calls off a forced exit.
  void close() const;

 private:
  class Watch;

  std::shared_ptr<Watch> watch_;
};

}  // namespace inphase
