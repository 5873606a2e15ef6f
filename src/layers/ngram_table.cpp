#include "layers/ngram_table.h"

#include <cstring>
#include <future>

#include "core/device.h"
#include "core/error.h"
#include "core/random.h"

namespace inphase {
namespace {

// The GPU waits while the host gathers, and each row is likely a miss in all of the CPU's caches.
constexpr int64_t kGatheringThreads = 8;
constexpr int64_t kLeastWindowsOfAThread = 256;

/// Multiples of 1/512 within 1/4 of zero, which bfloat16 holds exactly.
void draw_row(int64_t row, int64_t width, at::BFloat16* values) {
  static const auto of_byte = [] {
    std::array<at::BFloat16, 256> all{};
    for (size_t byte = 0; byte < all.size(); ++byte) {
      all[byte] = static_cast<float>(static_cast<int8_t>(byte)) / 512;
    }
    return all;
  }();
  const RandomKey random(row);
  for (int64_t first = 0; first < width; first += 8) {
    uint64_t bits = random.with(first).bits();
    for (int64_t column = first; column < std::min(first + 8, width); ++column, bits >>= 8) {
      values[column] = of_byte[bits & 0xff];
    }
  }
}

}  // namespace

void NgramTable::open(std::vector<Part> parts, at::ScalarType dtype, NgramHash hash) {
  require(step_calls_.empty() || dtype == dtype_, "the new weights hold ", spec_.name,
          " in another dtype than the model that is running");
  parts_ = std::move(parts);
  dtype_ = dtype;
  spec_.hash = std::move(hash);
}

int64_t NgramTable::row_bytes() const {
  return spec_.width * static_cast<int64_t>(at::elementSize(dtype_));
}

void NgramTable::copy_row(int64_t row, char* to) const {
  if (parts_.empty()) {
    draw_row(row, spec_.width, reinterpret_cast<at::BFloat16*>(to));
    return;
  }
  const Part& part = *std::prev(std::ranges::upper_bound(parts_, row, {}, &Part::first_row));
  std::memcpy(to, part.bytes.get() + (row - part.first_row) * row_bytes(), row_bytes());
}

void NgramTable::gather(const int32_t* windows, int64_t count, char* to) const {
  const NgramHash& hash = spec_.hash;
  const int64_t heads_per_size = std::ssize(hash.sizes) / (ngram_size() - 1);
  for (int64_t index = 0; index < count; ++index) {
    const int32_t* own = windows + (index + 1) * ngram_size() - 1;
    int64_t mixed = std::max(*own, 0) * hash.multipliers.front();
    bool has_restarted = false;
    for (int64_t back = 1, head = 0; back < ngram_size(); ++back) {
      has_restarted = has_restarted || own[-back] < 0 || own[-back] == hash.restart_token;
      mixed ^= (has_restarted ? hash.restart_token : own[-back]) * hash.multipliers[back];
      for (; head < back * heads_per_size; ++head, to += row_bytes()) {
        copy_row(hash.offsets[head] + mixed % hash.sizes[head], to);
      }
    }
  }
}

Tensor NgramTable::read(int64_t first_row, int64_t count) const {
  Tensor rows = at::empty({count, spec_.width}, dtype_);
  auto* const to = static_cast<char*>(rows.data_ptr());
  for (int64_t index = 0; index < count; ++index) {
    copy_row(first_row + index, to + index * row_bytes());
  }
  return rows;
}

Tensor NgramTable::look_up(const Tensor& windows, [[maybe_unused]] bool is_decode_step) {
  TORCH_CHECK(dtype_ != at::ScalarType::Undefined, spec_.name, " has not been opened");
  const int64_t count = windows.size(0);
  if constexpr (kCudaBuilt) {
    if (is_decode_step && windows.is_cuda()) {
      Tensor found = at::empty({count, embedding_width()}, windows.options().dtype(dtype_));
      auto& call = step_calls_[count];
      if (!call) {
        call = std::make_shared<ops::cuda::HostCall>(
            windows.nbytes(), found.nbytes(), [this, count](const char* tokens, char* to) {
              gather(reinterpret_cast<const int32_t*>(tokens), count, to);
            });
      }
      call->run(windows.contiguous(), found);
      return found;
    }
  }
  const Tensor on_host = windows.contiguous().cpu();
  const Tensor found =
      at::empty({count, embedding_width()}, at::dtype(dtype_).pinned_memory(windows.is_cuda()));
  const int64_t each = std::max(ceil_div(count, kGatheringThreads), kLeastWindowsOfAThread);
  const auto gather_from = [&](int64_t first) {
    gather(on_host.const_data_ptr<int32_t>() + first * ngram_size(), std::min(each, count - first),
           static_cast<char*>(found.data_ptr()) + first * embedding_width() * found.element_size());
  };
  std::vector<std::future<void>> others;
  for (int64_t first = each; first < count; first += each) {
    others.push_back(std::async(std::launch::async, gather_from, first));
  }
  gather_from(0);
  std::ranges::for_each(others, &std::future<void>::get);
  return upload(found, windows.device());
}

}  // namespace inphase
