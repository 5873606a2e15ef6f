#include "ops/token_masks.h"

#include "core/device.h"

namespace inphase::ops {
namespace {

constexpr int64_t kMaskedLogitsAtOnce = int64_t{1} << 26;  // each takes two bytes meanwhile

}  // namespace

void TokenMasks::apply(const Tensor& logits, int64_t first_row, int64_t first_token) const {
  if (!defined() || logits.numel() == 0) {
    return;
  }
  const at::Device device = logits.device();
  const int64_t tokens = logits.size(1);
  const int64_t bytes = ceil_div(first_token + tokens, 8);
  // Mask 0 becomes the one that allows everything.
  const Tensor sized = at::constant_pad_nd(upload(bits, device), {0, bytes - bits.size(1)}, 0);
  const Tensor table = at::constant_pad_nd(sized, {0, 0, 1, 0}, 0xff);
  const Tensor chosen = upload(of_rows.narrow(0, first_row, logits.size(0)) + 1, device);
  const Tensor places = upload(std::vector<uint8_t>{1, 2, 4, 8, 16, 32, 64, 128}, device);
  const int64_t step = std::max<int64_t>(kMaskedLogitsAtOnce / (8 * bytes), 1);
  for (int64_t row = 0; row < logits.size(0); row += step) {
    const Tensor own = table.index_select(0, chosen.slice(0, row, row + step));
    const Tensor is_banned = own.unsqueeze(2).bitwise_and(places).flatten(1) == 0;
    logits.slice(0, row, row + step)
        .masked_fill_(is_banned.narrow(1, first_token, tokens), kBannedLogit);
  }
}

}  // namespace inphase::ops
