#pragma once

#include <map>

#include "core/files.h"
#include "parallel/transport.h"

namespace inphase {

/// Another rank has died or timed out. The message names the operation.
class RanksLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The bytes that this rank has sent, by purpose, assuming ring collectives.
using Traffic = std::map<std::string, int64_t>;

// Two entries of `Traffic` count host-side collectives instead: their calls, and the larger of what
// each sends and receives.
inline constexpr const char* kHostCollectives = "host_collectives";
inline constexpr const char* kHostBytes = "host_bytes";

/// A process group. All its ranks must make the same calls in the same order. A group of one needs
/// no transport. These collectives are not differentiable.
class RankGroup {
 public:
  RankGroup() = default;
  RankGroup(std::string name, int64_t rank, int64_t size, std::shared_ptr<Transport> transport,
            std::shared_ptr<Traffic> traffic);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }
  bool is_first() const { return rank_ == 0; }
  bool is_last() const { return rank_ == size_ - 1; }

  /// The same ranks, with their bytes counted under another name.
  RankGroup named(std::string name) const;

  // All-reduce is in place. Shards are equal in size, and lie along dimension 0 in rank order.
  void all_reduce(const Tensor& values) const;
  [[nodiscard]] Pending start_all_gather(const Tensor& all, const Tensor& own) const;
  void all_gather_into(const Tensor& all, const Tensor& own) const;
  Tensor all_gather(const Tensor& own) const;
  [[nodiscard]] Pending start_reduce_scatter(const Tensor& own, const Tensor& all) const;
  Tensor reduce_scatter(const Tensor& all) const;
  Tensor all_to_all(const Tensor& sent) const;
  Tensor all_to_all(const Tensor& sent, const AllToAllSplits& rows) const;
  [[nodiscard]] Pending start_sending(const Tensor& values, int64_t peer) const;
  void receive(const Tensor& values, int64_t peer) const;

  // Host-side collectives, which do not wait for a device.
  int64_t least(int64_t value) const;
  bool any(bool value) const { return least(value ? 0 : 1) == 0; }
  /// All-gathers the messages, in rank order.
  std::vector<Json> share(const Json& message) const;
  /// The first rank's message.
  Json broadcast(Json message) const;
  /// Takes a message for each rank, and returns one from each. A null message is not sent.
  std::vector<Json> exchange(std::vector<Json> messages) const;
  void sum_on_host(const Tensor& values) const;
  /// Completes a list in which one rank has set each value, and the others have only zero bytes.
  template <typename T>
  requires std::is_trivially_copyable_v<T>
  void fill_in(std::vector<T>& values) const {
    sum_on_host(at::from_blob(values.data(), {std::ssize(values), sizeof(T)}, at::kByte));
  }

 private:
  Pending start(const char* operation, const std::function<Pending()>& begin) const;
  void count(int64_t bytes) const;
  void count_on_host(int64_t bytes) const;
  Tensor gather_on_host(const Tensor& own) const;
  Tensor all_to_all_on_host(const Tensor& sent, const AllToAllSplits& rows) const;

  std::string name_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
  std::shared_ptr<Transport> transport_;
  std::shared_ptr<Traffic> traffic_;
};

}  // namespace inphase
