#include "parallel/connect.h"

#include "core/device.h"

namespace inphase {
namespace {

class IgnoredWarnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning&) override {}
};

/// A row for each rank.
Tensor message(const RankGroup& group, at::Device device, int64_t bytes) {
  const int64_t columns = ceil_div(bytes, group.size() * static_cast<int64_t>(sizeof(float)));
  return at::zeros({group.size(), columns}, at::TensorOptions(device).dtype(at::kFloat));
}

void pass(const RankGroup& group, const Tensor& values, int64_t sender, int64_t receiver) {
  if (group.rank() == sender) {
    group.start_sending(values, receiver)();
  } else if (group.rank() == receiver) {
    group.receive(values, sender);
  }
}

}  // namespace

void connect_collectives(const RankGroup& group, at::Device device, int64_t bytes) {
  const Tensor values = message(group, device, bytes);
  group.all_reduce(values);
  group.all_gather_into(values, group.reduce_scatter(values));
  synchronize(device);
}

void connect_all_to_all(const RankGroup& group, at::Device device, int64_t bytes) {
  group.all_to_all(message(group, device, bytes));
  synchronize(device);
}

void connect_pipeline(const RankGroup& group, at::Device device, int64_t bytes) {
  const Tensor values = message(group, device, bytes);
  // Torch warns that each pair of ranks gets a communicator, which is what a pipeline needs.
  IgnoredWarnings ignored;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignored);
  const int64_t pairs = group.size() > 2 ? group.size() : 1;
  for (int64_t rank = 0; rank < pairs; ++rank) {
    const int64_t next = (rank + 1) % group.size();
    pass(group, values, rank, next);
    pass(group, values, next, rank);
  }
  synchronize(device);
}

}  // namespace inphase
