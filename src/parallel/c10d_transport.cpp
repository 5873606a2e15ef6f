#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "parallel/transport.h"

namespace inphase {
namespace {

constexpr int kTag = 0;

class C10dTransport : public Transport {
 public:
  explicit C10dTransport(const std::string& name) : group_(c10d::resolve_process_group(name)) {}

  Pending all_reduce(const Tensor& values) override {
    Tensors list = {values};
    return pending(group_->allreduce(list), list);
  }

  Pending all_gather(const Tensor& all, const Tensor& own) override {
    Tensors both = {all, own};
    return pending(group_->_allgather_base(both[0], both[1]), both);
  }

  Pending reduce_scatter(const Tensor& own, const Tensor& all) override {
    Tensors both = {own, all};
    return pending(group_->_reduce_scatter_base(both[0], both[1]), both);
  }

  Pending all_to_all(const Tensor& received, const Tensor& sent,
                     const AllToAllSplits& rows) override {
    Tensors both = {received, sent};
    AllToAllSplits sizes = rows;
    return pending(group_->alltoall_base(both[0], both[1], sizes.received, sizes.sent), both);
  }

  Pending send(const Tensor& values, int64_t peer) override {
    Tensors list = {goes_through_host(values) ? values.cpu() : values};
    return pending(group_->send(list, static_cast<int>(peer), kTag), list);
  }

  Pending receive(const Tensor& values, int64_t peer) override {
    Tensors list = {goes_through_host(values) ? at::empty_like(values, at::kCPU) : values};
    return [work = group_->recv(list, static_cast<int>(peer), kTag), list, values] {
      work->wait();
      values.copy_(list.front());
    };
  }

 private:
  static Pending pending(c10::intrusive_ptr<c10d::Work> work, Tensors kept_alive) {
    return [work = std::move(work), kept_alive = std::move(kept_alive)] { work->wait(); };
  }

  /// Gloo's collectives take a GPU's tensors, but its sends do not.
  bool goes_through_host(const Tensor& values) const {
    return values.is_cuda() && group_->getBackend(at::kCUDA)->getBackendName() == "gloo";
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace

std::shared_ptr<Transport> c10d_transport(const std::string& group_name) {
  return std::make_shared<C10dTransport>(group_name);
}

}  // namespace inphase
