#include "train/offloading.h"

#include <set>

#include "core/device.h"

namespace inphase {
namespace {

constexpr int64_t kLeastLead = 2;  // a layer
constexpr int64_t kMostLead = 8;
constexpr int64_t kPieceElements = int64_t{1} << 24;
constexpr int64_t kPiecesAtOnce = 4;
// While a backward pass takes a row through this many weights, the bus brings a byte: about so for
// an H100 on PCIe 5, and for an A100 on PCIe 4.
constexpr int64_t kProductsForAByte = 3200;
constexpr int64_t kMostVisitingElements = int64_t{1} << 27;

int64_t owned_elements(const Parameter* parameter) {
  return c10::multiply_integers(parameter->owned_shape());
}

int64_t offloaded_grad_bytes(const Block& block) {
  int64_t bytes = 0;
  for (const Parameter* parameter : block.unit()) {
    bytes +=
        parameter->has_grad_on_host() ? 4 * c10::multiply_integers(parameter->spec().shape) : 0;
  }
  return bytes;
}

/// Whole matrices travel. So the fewer of them do, the more blocks each one's way is spread over.
int64_t lead_in_blocks(const std::vector<Block>& blocks) {
  int64_t all = 0;
  int64_t offloaded = 1;
  for (const Block& block : blocks) {
    for (const Parameter* parameter : trained(block.unit())) {
      all += 4 * owned_elements(parameter);
    }
    offloaded += offloaded_grad_bytes(block);
  }
  return std::clamp(ceil_div(all, offloaded), kLeastLead, kMostLead);
}

}  // namespace

Unit share_of_matrices(Unit parameters, double share) {
  EvenShare even(share);
  for (Parameter*& parameter : parameters) {
    if (!parameter->spec().is_matrix() || !even.takes(owned_elements(parameter))) {
      parameter = nullptr;
    }
  }
  std::erase(parameters, nullptr);
  return parameters;
}

Unit smallest_matrices(Unit parameters, double share) {
  std::erase_if(parameters, [](const Parameter* each) { return !each->spec().is_matrix(); });
  std::ranges::stable_sort(parameters, std::greater(), owned_elements);
  int64_t later = 0;
  for (const Parameter* parameter : parameters) {
    later += owned_elements(parameter);
  }
  double wanted = share * static_cast<double>(later);
  Unit taken;
  for (Parameter* parameter : parameters) {
    later -= owned_elements(parameter);
    if (static_cast<double>(later) < wanted) {
      taken.push_back(parameter);
      wanted -= static_cast<double>(owned_elements(parameter));
    }
  }
  return taken;
}

bool may_visit(const Parameter& parameter) {
  return parameter.mesh().world.size() == 1 && owned_elements(&parameter) <= kMostVisitingElements;
}

Unit trained(Unit parameters) {
  std::erase_if(parameters, [](const Parameter* parameter) { return parameter->is_frozen(); });
  return parameters;
}

void mark_offloaded_gradients(Model& model, double share) {
  require(share == 0 || model.mesh().world.size() == 1,
          "gradients go to the host only on one rank; on several, --fsdp shards them");
  Unit of_blocks;
  for (const Block& block : model.blocks()) {
    std::ranges::copy(trained(block.unit()), std::back_inserter(of_blocks));
  }
  for (Parameter* parameter : share_of_matrices(of_blocks, share)) {
    parameter->keep_grad_on_host();
  }
}

void offload_gradients(Model& model, double share) {
  mark_offloaded_gradients(model, share);
  std::ranges::for_each(model.parameters(), &Parameter::allocate_host_grad);
}

int64_t spare_traffic(const Block& block, int64_t rows) {
  int64_t weights = 0;
  for (const Parameter* parameter : block.unit()) {
    weights += parameter->spec().of_experts ? 0 : owned_elements(parameter);
  }
  return rows * weights / kProductsForAByte - 2 * offloaded_grad_bytes(block);  // there and back
}

GradientTraffic::GradientTraffic(const std::vector<Block>& blocks)
    : blocks_(blocks), lead_(lead_in_blocks(blocks)) {
  for (const Block& block : blocks_) {
    std::ranges::for_each(block.unit(), &Parameter::send_back_grad);
  }
}

void GradientTraffic::before_pass() {
  leaving_.clear();  // no gradient may be fetched before it has arrived
  before_block(std::ssize(blocks_));
}

void GradientTraffic::before_block(int64_t place) const {
  for (int64_t ahead = 0; ahead <= lead_; ++ahead) {
    if (const Unit* unit = unit_at(blocks_, place - ahead)) {
      std::ranges::for_each(*unit, &Parameter::start_fetching_grad);
    }
  }
}

void GradientTraffic::after_block(int64_t place, bool is_last_microbatch, bool has_room) {
  if (std::ssize(leaving_) == lead_) {
    leaving_.pop_front();
  }
  std::vector<Transfer>& transfers = leaving_.emplace_back();
  if (is_last_microbatch && has_room) {
    return;
  }
  for (Parameter* parameter : blocks_[place].unit()) {
    if (parameter->has_grad_on_host()) {
      transfers.push_back(parameter->send_grad_to_host(/*measures=*/is_last_microbatch));
    }
  }
}

int64_t GradientTraffic::transient_bytes(const std::vector<Block>& blocks) {
  const int64_t window = 2 * lead_in_blocks(blocks) + 1;
  int64_t most = 0;
  int64_t bytes = 0;
  for (int64_t place = 0; place < std::ssize(blocks); ++place) {
    bytes += offloaded_grad_bytes(blocks[place]);
    bytes -= place < window ? 0 : offloaded_grad_bytes(blocks[place - window]);
    most = std::max(most, bytes);
  }
  return most;
}

/// An update's tensors, all on the GPU.
struct StreamedAdamW::Piece {
  explicit Piece(const Update& its_update) : update(its_update), tensors(update.tensors) {
    const at::Device device = tensors.front().device();
    for (Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.device() != device) {
        const Tensor on_host = std::exchange(tensor, at::empty_like(tensor, at::device(device)));
        transfers.emplace_back(tensor, on_host);
      }
    }
  }

  void update_and_send_back() {
    transfers.clear();
    const auto& [weights, low_bits, mean, square, grad] = tensors;
    ops::adamw_update({weights, low_bits}, {mean, square}, grad, update.step);
    for (size_t index = 0; index + 1 < tensors.size(); ++index) {  // the gradient is spent
      if (!tensors[index].is_same(update.tensors[index])) {
        transfers.emplace_back(update.tensors[index], tensors[index]);
      }
    }
  }

  const Update& update;
  std::array<Tensor, 5> tensors;
  std::vector<Transfer> transfers;
};

void StreamedAdamW::add(const ops::MasterWeights& weights, const ops::Moments& moments,
                        const Tensor& grad, const kernels::AdamWStep& step) {
  for (int64_t first = 0; first < grad.numel(); first += kPieceElements) {
    const auto piece = [&](const Tensor& whole) {
      return whole.defined() ? whole.view(-1).slice(0, first, first + kPieceElements) : whole;
    };
    updates_.push_back({{piece(weights.value), piece(weights.low_bits), piece(moments.mean),
                         piece(moments.square), piece(grad)},
                        step.from_element(first)});
  }
}

void StreamedAdamW::run() {
  if (updates_.empty()) {
    return;
  }
  std::deque<Piece> pieces;
  pieces.emplace_back(updates_.front());
  for (size_t next = 1; next <= updates_.size(); ++next) {
    Piece& current = pieces.back();
    if (std::ssize(pieces) == kPiecesAtOnce) {
      pieces.pop_front();
    }
    if (next < updates_.size()) {
      pieces.emplace_back(updates_[next]);
    }
    current.update_and_send_back();
  }
  pieces.clear();
  synchronize(updates_.front().tensors.front().device());
  updates_.clear();
}

ParkedWeights::ParkedWeights(Model& model, const Model& other, double share)
    : of_other_(&other.parameters().visiting_state()) {
  std::set<const void*> shared;
  for (const Parameter& parameter : other.parameters()) {
    shared.insert(parameter.value().defined() ? parameter.value().const_data_ptr() : nullptr);
  }
  Unit own = model.parameters().all();
  std::erase_if(own, [&](const Parameter* parameter) {
    return !parameter->value().defined() || parameter->spec().replicated ||
           shared.contains(parameter->value().const_data_ptr());
  });
  for (Parameter* parameter : share_of_matrices(own, share)) {
    const Tensor value = parameter->swap_out();
    parked_.emplace_back(
        parameter, zeros_on_host(value.sizes(), value.scalar_type(), value.device()).copy_(value));
  }
  // A visit follows the release of the sampler's cache. Copies run at half their rate just after
  // that much memory has gone back to the driver, and expandable segments keep it.
  if (!parked_.empty() && model.mesh().world.size() == 1) {
    of_other_->expand_segments(model.device());
    release_cached_memory(model.device());
  }
}

ParkedWeights::Visit::Visit(const ParkedWeights& weights) : weights_(weights) {
  if (!weights.parked_.empty()) {
    weights.of_other_->leave();
  }
  for (const auto& [parameter, on_host] : weights.parked_) {
    parameter->start_swapping_in(on_host);
  }
}

ParkedWeights::Visit::~Visit() {
  for (const auto& [parameter, on_host] : weights_.parked_) {
    parameter->swap_out();
  }
}

void ParkedWeights::Visit::await() const {
  for (const auto& [parameter, on_host] : weights_.parked_) {
    parameter->await_value();
  }
}

void ParkedWeights::Visit::keep_changes() const {
  for (const auto& [parameter, on_host] : weights_.parked_) {
    on_host.narrow(0, 0, parameter->value().size(0)).copy_(parameter->value());
  }
}

}  // namespace inphase
