#include "parallel/collectives.h"

#include "core/autograd.h"

namespace inphase {
namespace {

/// Recorded even if x needs no gradient, because the other ranks will run the collective.
template <typename Backward>
Tensor with_backward(const char* name, const Tensor& x, Tensor result, Backward backward) {
  if (at::GradMode::is_enabled()) {
    record_backward(name, {x}, {result}, [backward = std::move(backward)](const Tensors& grads) {
      return Tensors{backward(grads[0])};
    });
  }
  return result;
}

Tensor sum_into_stream(const Mesh& mesh, const Tensor& part) {
  if (!mesh.layout.sp) {
    Tensor sum = part.detach().clone(at::MemoryFormat::Contiguous);
    mesh.tp.all_reduce(sum);
    return sum;
  }
  const int64_t padding = round_up(part.size(0), mesh.tp.size()) - part.size(0);
  return mesh.tp.reduce_scatter(
      padding == 0 ? part : at::constant_pad_nd(part.detach(), {0, 0, 0, padding}));
}

Tensor whole_stream(const Mesh& mesh, const Tensor& stream, int64_t rows) {
  return (mesh.layout.sp ? mesh.tp.all_gather(stream).narrow(0, 0, rows) : stream).detach();
}

}  // namespace

Tensor gather_rows(const RankGroup& group, const Tensor& own) {
  return with_backward("GatherRows", own, group.all_gather(own),
                       [group](const Tensor& grad) { return group.reduce_scatter(grad); });
}

Tensor exchange_rows(const RankGroup& group, const Tensor& sent) {
  return with_backward("ExchangeRows", sent, group.all_to_all(sent),
                       [group](const Tensor& grad) { return group.all_to_all(grad); });
}

Tensors all_to_all_rows(const RankGroup& group, const Tensors& sent, const AllToAllSplits& rows) {
  Tensors received;
  for (const Tensor& tensor : sent) {
    received.push_back(group.all_to_all(tensor, rows));
  }
  if (at::GradMode::is_enabled()) {
    record_backward("TradeRows", sent, received, [group, rows](const Tensors& grads) {
      return all_to_all_rows(group, grads, rows.reversed());
    });
  }
  return received;
}

int64_t stream_rows(const Mesh& mesh, int64_t rows) {
  return mesh.layout.sp ? ceil_div(rows, mesh.tp.size()) : rows;
}

Tensor enter_branch(const Mesh& mesh, const Tensor& stream, int64_t rows) {
  if (mesh.tp.size() == 1) {
    return stream;
  }
  return with_backward("EnterBranch", stream, whole_stream(mesh, stream, rows),
                       [&mesh](const Tensor& grad) { return sum_into_stream(mesh, grad); });
}

Tensor leave_branch(const Mesh& mesh, const Tensor& part) {
  if (mesh.tp.size() == 1) {
    return part;
  }
  return with_backward(
      "LeaveBranch", part, sum_into_stream(mesh, part),
      [&mesh, rows = part.size(0)](const Tensor& grad) { return whole_stream(mesh, grad, rows); });
}

Tensor leave_branch_backward(const Mesh& mesh, const Tensor& d_stream, int64_t rows) {
  return whole_stream(mesh, d_stream, rows);
}

}  // namespace inphase
