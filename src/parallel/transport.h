#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/types.h"

namespace inphase {

/// Waits for an operation that has been started.
using Pending = std::function<void()>;

/// How many rows a rank sends to each rank, and receives from each. Empty for equal parts.
struct AllToAllSplits {
  std::vector<int64_t> sent;
  std::vector<int64_t> received;

  AllToAllSplits reversed() const { return {received, sent}; }
};

/// The communication backend of one group. Shards lie along dimension 0.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Pending all_reduce(const Tensor& values) = 0;
  virtual Pending all_gather(const Tensor& all, const Tensor& own) = 0;
  virtual Pending reduce_scatter(const Tensor& own, const Tensor& all) = 0;
  virtual Pending all_to_all(const Tensor& received, const Tensor& sent,
                             const AllToAllSplits& rows) = 0;
  virtual Pending send(const Tensor& values, int64_t peer) = 0;
  virtual Pending receive(const Tensor& values, int64_t peer) = 0;
};

/// The c10d process group that is registered under this name.
std::shared_ptr<Transport> c10d_transport(const std::string& group_name);

/// A transport whose operations are left out of CUDA graphs, and launched between a graph's parts.
/// It is for groups whose ranks do not capture together, which NCCL would require of them.
std::shared_ptr<Transport> between_graphs(std::shared_ptr<Transport> transport);

}  // namespace inphase
