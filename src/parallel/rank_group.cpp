#include "parallel/rank_group.h"

#include "core/memory_errors.h"

namespace inphase {
namespace {

int64_t bytes_of(const Tensor& tensor) {
  return static_cast<int64_t>(tensor.nbytes());
}

Tensor with_rows(const Tensor& like, int64_t rows) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape.front() = rows;
  return at::empty(shape, like.options());
}

Tensor dense(const Tensor& tensor) {
  return tensor.detach().contiguous();
}

/// Whether the cause lies in this rank's memory or GPU, and not with a peer.
bool is_own_fault(const std::exception& error) {
  return is_host_full(error) || gpu_shortage(error) ||
         line_with(error, {"CUDA error", "unhandled cuda error", "shared memory segment"});
}

std::vector<int64_t> integers_of(const Tensor& values) {
  return {values.const_data_ptr<int64_t>(), values.const_data_ptr<int64_t>() + values.numel()};
}

/// Unlike JSON text, CBOR keeps every bit of a number, even a NaN. A null message takes no bytes.
void append_message(const Json& message, std::vector<uint8_t>& bytes) {
  if (!message.is_null()) {
    Json::to_cbor(message, bytes);
  }
}

std::vector<Json> read_messages(const uint8_t* next, const std::vector<int64_t>& sizes) {
  std::vector<Json> messages;
  for (const int64_t size : sizes) {
    messages.push_back(size == 0 ? Json() : Json::from_cbor(next, next + size));
    next += size;
  }
  return messages;
}

template <typename Step>
auto naming_failures(const std::string& what, const Step& step) {
  try {
    return step();
  } catch (const std::exception& error) {
    if (is_own_fault(error)) {
      throw;
    }
    const std::string_view detail = error.what();
    throw RanksLost(c10::str(what, " failed; another rank has died or stalled. ",
                             detail.substr(0, detail.find('\n'))));
  }
}

}  // namespace

RankGroup::RankGroup(std::string name, int64_t rank, int64_t size,
                     std::shared_ptr<Transport> transport, std::shared_ptr<Traffic> traffic)
    : name_(std::move(name)),
      rank_(rank),
      size_(size),
      transport_(std::move(transport)),
      traffic_(std::move(traffic)) {}

RankGroup RankGroup::named(std::string name) const {
  return {std::move(name), rank_, size_, transport_, traffic_};
}

Pending RankGroup::start(const char* operation, const std::function<Pending()>& begin) const {
  const std::string what = c10::str(operation, " in the group '", name_, "'");
  return [what, wait = naming_failures(what, begin)] { naming_failures(what, wait); };
}

void RankGroup::count(int64_t bytes) const {
  (*traffic_)[name_] += bytes;
}

void RankGroup::all_reduce(const Tensor& values) const {
  if (size_ > 1) {
    count(2 * bytes_of(values) * (size_ - 1) / size_);
    start("an all-reduce", [&] { return transport_->all_reduce(values.detach()); })();
  }
}

Pending RankGroup::start_all_gather(const Tensor& all, const Tensor& own) const {
  count(bytes_of(own) * (size_ - 1));
  return start("an all-gather", [&] { return transport_->all_gather(all, dense(own)); });
}

void RankGroup::all_gather_into(const Tensor& all, const Tensor& own) const {
  start_all_gather(all, own)();
}

Tensor RankGroup::all_gather(const Tensor& own) const {
  if (size_ == 1) {
    return own.detach();
  }
  Tensor all = with_rows(own, own.size(0) * size_);
  all_gather_into(all, own);
  return all;
}

Pending RankGroup::start_reduce_scatter(const Tensor& own, const Tensor& all) const {
  count(bytes_of(own) * (size_ - 1));
  return start("a reduce-scatter", [&] { return transport_->reduce_scatter(own, dense(all)); });
}

Tensor RankGroup::reduce_scatter(const Tensor& all) const {
  Tensor own = with_rows(all, all.size(0) / size_);
  start_reduce_scatter(own, all)();
  return own;
}

Tensor RankGroup::all_to_all(const Tensor& sent) const {
  Tensor received = with_rows(sent, sent.size(0));
  count(bytes_of(sent) * (size_ - 1) / size_);
  start("an all-to-all", [&] { return transport_->all_to_all(received, dense(sent), {}); })();
  return received;
}

Tensor RankGroup::all_to_all(const Tensor& sent, const AllToAllSplits& rows) const {
  Tensor received = with_rows(sent, c10::sum_integers(rows.received));
  count(bytes_of(sent.slice(0, rows.sent[rank_])));  // all but the rows that it keeps
  start("an all-to-all", [&] { return transport_->all_to_all(received, dense(sent), rows); })();
  return received;
}

Pending RankGroup::start_sending(const Tensor& values, int64_t peer) const {
  count(bytes_of(values));
  return start("a send", [&] { return transport_->send(dense(values), peer); });
}

void RankGroup::receive(const Tensor& values, int64_t peer) const {
  start("a receive", [&] { return transport_->receive(values, peer); })();
}

void RankGroup::count_on_host(int64_t bytes) const {
  ++(*traffic_)[kHostCollectives];
  (*traffic_)[kHostBytes] += bytes;
}

void RankGroup::sum_on_host(const Tensor& values) const {
  if (size_ > 1 && values.numel() > 0) {
    count_on_host(2 * bytes_of(values) * (size_ - 1) / size_);
    start("an all-reduce of messages", [&] { return transport_->all_reduce(values); })();
  }
}

Tensor RankGroup::all_to_all_on_host(const Tensor& sent, const AllToAllSplits& rows) const {
  Tensor received = with_rows(sent, rows.sent.empty() ? size_ : c10::sum_integers(rows.received));
  count_on_host(std::max(bytes_of(sent), bytes_of(received)));
  start("an all-to-all of messages",
        [&] { return transport_->all_to_all(received, sent, rows); })();
  return received;
}

Tensor RankGroup::gather_on_host(const Tensor& own) const {
  count_on_host(bytes_of(own) * (size_ - 1));
  Tensor all = with_rows(own, own.size(0) * size_);
  start("an all-gather of messages", [&] { return transport_->all_gather(all, own); })();
  return all;
}

int64_t RankGroup::least(int64_t value) const {
  return size_ == 1 ? value : gather_on_host(at::tensor({value})).min().item<int64_t>();
}

std::vector<Json> RankGroup::share(const Json& message) const {
  if (size_ == 1) {
    return std::vector<Json>(1, message);
  }
  std::vector<uint8_t> own;
  append_message(message, own);
  const std::vector<int64_t> sizes = integers_of(gather_on_host(at::tensor({std::ssize(own)})));
  // An all-gather would pad every message to the longest.
  std::vector<uint8_t> all(c10::sum_integers(sizes));
  std::ranges::copy(own, all.begin() + c10::sum_integers(sizes.begin(), sizes.begin() + rank_));
  fill_in(all);
  return read_messages(all.data(), sizes);
}

Json RankGroup::broadcast(Json message) const {
  return size_ == 1 ? std::move(message) : std::move(share(is_first() ? message : Json()).front());
}

std::vector<Json> RankGroup::exchange(std::vector<Json> messages) const {
  if (size_ == 1) {
    return messages;
  }
  Json own = std::exchange(messages[rank_], {});
  std::vector<uint8_t> bytes;
  AllToAllSplits sizes;
  for (Json& message : messages) {
    const int64_t before = std::ssize(bytes);
    append_message(std::exchange(message, {}), bytes);
    sizes.sent.push_back(std::ssize(bytes) - before);
  }
  sizes.received = integers_of(all_to_all_on_host(at::tensor(at::ArrayRef(sizes.sent)), {}));
  const Tensor received = all_to_all_on_host(at::tensor(at::ArrayRef(bytes)), sizes);
  messages = read_messages(received.const_data_ptr<uint8_t>(), sizes.received);
  messages[rank_] = std::move(own);
  return messages;
}

}  // namespace inphase
