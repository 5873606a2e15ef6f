#include "train/mtp_loss.h"

#include "core/autograd.h"

namespace inphase {
namespace {

class MtpLoss : public TokenLoss {
 public:
  MtpLoss(Tensor weights, double coefficient, Tensor sum)
      : weights_(std::move(weights)), coefficient_(coefficient), sum_(std::move(sum)) {}

  Tensor operator()(const Tensor& logprobs, const Tensor& /*entropy*/,
                    int64_t first) const override {
    const Tensor loss = -(logprobs * weights_.narrow(0, first, logprobs.size(0))).sum();
    sum_.add_(loss.detach());
    return coefficient_ * loss;
  }

  bool depends_on_entropy() const override { return false; }

 private:
  Tensor weights_;
  double coefficient_;
  Tensor sum_;
};

}  // namespace

void train_mtp_head(const Model& model, const Microbatch& microbatch, const Tensor& hidden) {
  const ops::Batch& batch = microbatch.batch;
  const MtpHead& mtp_head = *model.mtp_head();
  Unit used = mtp_head.unit();
  used.insert(used.end(), {&model.embedding().weight(), &model.head().weight()});
  const Gathered weights(used);

  // The rolls cross sequence boundaries, at a sequence's last token and its first output. Neither
  // affects the loss.
  const Tensor next_embeddings = model.embedding().embed(batch.tokens.roll(-1));
  const Tensor output = mtp_head.forward(hidden.detach(), next_embeddings, batch, nullptr);
  const Tensor x = microbatch.select_target_rows(output.roll(1, 0));
  const Tensor positions = microbatch.target_rows.defined()
                               ? batch.positions.index_select(0, microbatch.target_rows)
                               : batch.positions;
  const MtpLoss loss((positions > 0) / std::max<int64_t>(microbatch.step_targets, 1),
                     model.tuning().mtp_loss_coef, microbatch.mtp_loss);
  run_backward(x, model.head().backward(x, microbatch.targets, {}, loss, 0, {}, /*borrows=*/true));
}

}  // namespace inphase
