#include "core/graph_breaks.h"
#include "parallel/transport.h"

namespace inphase {
namespace {

/// The same memory, which it does not keep alive. A graph's temporaries stay at their addresses,
/// and later layers must be free to use them again.
Tensor borrowed(const Tensor& values) {
  return at::from_blob(values.data_ptr(), values.sizes(), values.strides(), values.options());
}

class BetweenGraphs : public Transport {
 public:
  explicit BetweenGraphs(std::shared_ptr<Transport> inner) : inner_(std::move(inner)) {}

  Pending all_reduce(const Tensor& values) override {
    return start({values},
                 [](Transport& inner, const Tensors& x) { return inner.all_reduce(x[0]); });
  }

  Pending all_gather(const Tensor& all, const Tensor& own) override {
    return start({all, own},
                 [](Transport& inner, const Tensors& x) { return inner.all_gather(x[0], x[1]); });
  }

  Pending reduce_scatter(const Tensor& own, const Tensor& all) override {
    return start({own, all}, [](Transport& inner, const Tensors& x) {
      return inner.reduce_scatter(x[0], x[1]);
    });
  }

  Pending all_to_all(const Tensor& received, const Tensor& sent,
                     const AllToAllSplits& rows) override {
    return start({received, sent}, [rows](Transport& inner, const Tensors& x) {
      return inner.all_to_all(x[0], x[1], rows);
    });
  }

  Pending send(const Tensor& values, int64_t peer) override {
    return start({values},
                 [peer](Transport& inner, const Tensors& x) { return inner.send(x[0], peer); });
  }

  Pending receive(const Tensor& values, int64_t peer) override {
    return start({values},
                 [peer](Transport& inner, const Tensors& x) { return inner.receive(x[0], peer); });
  }

 private:
  using Operation = std::function<Pending(Transport& inner, const Tensors& tensors)>;

  Pending start(Tensors tensors, const Operation& operation) {
    if (!break_graph) {
      return operation(*inner_, tensors);
    }
    std::ranges::transform(tensors, tensors.begin(), borrowed);
    break_graph([inner = inner_, operation, tensors] { operation(*inner, tensors)(); });
    return [] {};
  }

  std::shared_ptr<Transport> inner_;
};

}  // namespace

std::shared_ptr<Transport> between_graphs(std::shared_ptr<Transport> transport) {
  return std::make_shared<BetweenGraphs>(std::move(transport));
}

}  // namespace inphase
