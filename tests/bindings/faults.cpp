// Faults that tests plant in a run, to see that `inphase verify` finds them.

#include "rl/policy.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

/// Passes everything on to a real transport, but for one fault.
class FaultyTransport : public Transport {
 public:
  FaultyTransport(const std::string& group, int64_t rank, std::string fault)
      : real_(c10d_transport(group)), rank_(rank), fault_(std::move(fault)) {}

  /// A gather's backward pass then keeps only its own gradient.
  Pending reduce_scatter(const Tensor& own, const Tensor& all) override {
    if (fault_ != "slice") {
      return real_->reduce_scatter(own, all);
    }
    own.copy_(all.narrow(0, rank_ * own.size(0), own.size(0)));
    return [] {};
  }

  /// A rank whose last sequence has ended then passes on the state of an earlier microbatch.
  Pending all_gather(const Tensor& all, const Tensor& own) override {
    if (fault_ != "leak" || own.dim() != 4) {
      return real_->all_gather(all, own);
    }
    if (!latest_state_.defined() || own.any().item<bool>()) {
      latest_state_ = own;
    }
    return real_->all_gather(all, latest_state_);
  }

  Pending all_reduce(const Tensor& values) override { return real_->all_reduce(values); }
  Pending all_to_all(const Tensor& received, const Tensor& sent,
                     const AllToAllSplits& rows) override {
    return real_->all_to_all(received, sent, rows);
  }
  Pending send(const Tensor& values, int64_t peer) override { return real_->send(values, peer); }
  Pending receive(const Tensor& values, int64_t peer) override {
    return real_->receive(values, peer);
  }

 private:
  std::shared_ptr<Transport> real_;
  int64_t rank_;
  std::string fault_;
  Tensor latest_state_;
};

void break_cp(Mesh& mesh, const std::string& group, const std::string& fault) {
  mesh.cp =
      RankGroup("cp", mesh.cp.rank(), mesh.cp.size(),
                std::make_shared<FaultyTransport>(group, mesh.cp.rank(), fault), mesh.traffic);
}

void forget_tp_sum(Policy& policy, const std::string& name_ending) {
  for (const SectionRef& ref : sections_of(policy.model->parameters())) {
    if (ref.section().name.ends_with(name_ending)) {
      const_cast<Section&>(ref.section()).split.summed = false;
    }
  }
}

}  // namespace

void bind_faults(py::module_& testing) {
  testing.def("break_cp", break_cp);
  testing.def("forget_tp_sum", forget_tp_sum);
}

}  // namespace inphase::bindings
