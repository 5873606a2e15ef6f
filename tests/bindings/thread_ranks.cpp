// Ranks that are threads of one process, so that a test can afford hundreds of them.

#include <barrier>

#include "parallel/mesh.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

/// Where the ranks of one group show each other their tensors.
struct Table {
  explicit Table(int64_t size) : tensors(size), starts(size), barrier(size) {}

  Tensors tensors;
  std::vector<std::vector<int64_t>> starts;  // of the bytes for each rank, in an all-to-all
  std::barrier<> barrier;
};

/// Collectives on host tensors. It cannot send, and so serves no pipeline.
class ThreadTransport : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Table> table, int64_t rank)
      : table_(std::move(table)), rank_(rank) {}

  Pending all_reduce(const Tensor& values) override {
    meet(values, [&] { sum_on_first_rank(); });
    return meet(values, [&] { values.copy_(table_->tensors.front()); });
  }

  Pending all_gather(const Tensor& all, const Tensor& own) override {
    return meet(own, [&] {
      auto* next = static_cast<char*>(all.data_ptr());
      for (const Tensor& part : table_->tensors) {
        std::memmove(next, part.const_data_ptr(), part.nbytes());
        next += part.nbytes();
      }
    });
  }

  Pending reduce_scatter(const Tensor& own, const Tensor& all) override {
    const Tensor sum = all.clone();
    all_reduce(sum);
    own.copy_(sum.narrow(0, rank_ * own.size(0), own.size(0)));
    return [] {};
  }

  Pending all_to_all(const Tensor& received, const Tensor& sent,
                     const AllToAllSplits& rows) override {
    const int64_t size = std::ssize(table_->tensors);
    const int64_t row_bytes = c10::multiply_integers(sent.sizes().slice(1)) * sent.element_size();
    std::vector<int64_t> starts = {0};
    for (int64_t rank = 0; rank < size; ++rank) {
      const int64_t count = rows.sent.empty() ? sent.size(0) / size : rows.sent[rank];
      starts.push_back(starts.back() + count * row_bytes);
    }
    table_->starts[rank_] = std::move(starts);
    return meet(sent, [&] {
      auto* next = static_cast<char*>(received.data_ptr());
      for (int64_t rank = 0; rank < size; ++rank) {
        const auto* bytes = static_cast<const char*>(table_->tensors[rank].const_data_ptr());
        const std::vector<int64_t>& theirs = table_->starts[rank];
        next = std::copy(bytes + theirs[rank_], bytes + theirs[rank_ + 1], next);
      }
    });
  }

  Pending send(const Tensor& /*values*/, int64_t /*peer*/) override { refuse("no pipeline"); }
  Pending receive(const Tensor& /*values*/, int64_t /*peer*/) override { refuse("no pipeline"); }

 private:
  /// Runs `read` while all ranks' tensors are on the table.
  Pending meet(const Tensor& own, const std::function<void()>& read) {
    table_->tensors[rank_] = own;
    table_->barrier.arrive_and_wait();
    read();
    table_->barrier.arrive_and_wait();
    table_->tensors[rank_].reset();
    return [] {};
  }

  void sum_on_first_rank() const {
    const Tensors& all = table_->tensors;
    for (size_t rank = 1; rank_ == 0 && rank < all.size(); ++rank) {
      all.front().add_(all[rank]);
    }
  }

  std::shared_ptr<Table> table_;
  int64_t rank_;
};

std::vector<Mesh> thread_meshes(const ParallelLayout& layout) {
  std::map<std::pair<std::string, int64_t>, std::shared_ptr<Table>> tables;  // by the first member
  std::vector<Mesh> meshes;
  for (int64_t rank = 0; rank < layout.ranks(); ++rank) {
    Mesh::Transports transports;
    for (const auto& [name, members] : layout.groups_of(rank)) {
      std::shared_ptr<Table>& table = tables[{name, members.front()}];
      table = table ? table : std::make_shared<Table>(std::ssize(members));
      transports[name] = std::make_shared<ThreadTransport>(
          table, std::ranges::find(members, rank) - members.begin());
    }
    meshes.emplace_back(layout, rank, transports);
  }
  return meshes;
}

}  // namespace

void bind_thread_ranks(py::module_& testing) {
  testing.def("thread_meshes", thread_meshes, "One for each rank, whose thread alone may use it.");
}

}  // namespace inphase::bindings
