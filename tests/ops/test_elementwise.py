"""RMSNorm, SwiGLU, the matrix product and AdamW against float64."""

import float64
import pytest
import torch
import torch.nn.functional as F
from inphase import _testing as testing

ROWS = [1, 63, 64, 65, 2100]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("width", "offset"), [(72, 0), (1024, 1), (2560, 1), (8192, 0)])
@pytest.mark.mostly_slow(quick=4)
def test_rms_norm_with_its_residual(device, rows, width, offset):
    float64.assert_matches(
        lambda x, weight: testing.rms_norm(x, weight, 1e-6, offset),
        lambda x, weight: (float64.rms_norm(x, weight + offset), x * 1),
        {
            "x": torch.randn(rows, width, device=device).bfloat16(),
            "weight": torch.randn(width, device=device),
        },
        tolerance=0.003,
    )


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("width", [24, 3584])
def test_swiglu(device, rows, width):
    float64.assert_matches(
        lambda x: testing.swiglu(x),
        lambda x: F.silu(x[:, :width]) * x[:, width:],
        {"x": 3 * torch.randn(rows, 2 * width, device=device).bfloat16()},
        tolerance=0.003,
    )


@pytest.mark.parametrize("rows", [1, 3, 8, 9])
@pytest.mark.parametrize("inputs", [32, 72, 1024, 3584])
def test_a_product_of_few_rows_with_a_residual(device, rows, inputs):
    x, weight, residual = (
        torch.randn(shape, device=device).bfloat16()
        for shape in ((rows, inputs), (1032, inputs), (rows, 1032))
    )
    expected = x.double() @ weight.double().T + residual
    assert float64.relative_error(testing.project(x, weight, residual, False), expected) < 0.003


@pytest.mark.parametrize("targets", [[1, 2, 5], [3, 2, 0]], ids=["apart", "overlapping"])
@pytest.mark.parametrize("widths", [[4, 0, 100_000] + [8] * 130, [3, 8]], ids=["aligned", "odd"])
def test_blocks_are_all_read_before_any_is_written(device, widths, targets):
    tensors = [torch.randn(6 * 2, width, device=device) for width in widths]
    expected = [tensor.unflatten(0, (6, 2)).clone() for tensor in tensors]
    testing.copy_blocks(tensors, 6, [0, 0, 3], targets)
    for tensor, blocks in zip(tensors, expected, strict=True):
        blocks[targets] = blocks[[0, 0, 3]]
        assert torch.equal(tensor, blocks.flatten(0, 1))


def exact_adamw(start, grads, lr, weight_decay):
    weights = start.double().requires_grad_()
    optimizer = torch.optim.AdamW([weights], lr=lr, weight_decay=weight_decay)
    for grad in grads:
        weights.grad = grad.double()
        optimizer.step()
    state = optimizer.state[weights]
    return weights.detach(), state["exp_avg"], state["exp_avg_sq"]


@pytest.mark.parametrize("count", [*ROWS, 40_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_keeps_updates_far_below_bfloat16_precision(device, count, dtype):
    start = 0.02 * torch.randn(count, device=device)
    grads = [1 + torch.randn_like(start) for _ in range(5)]
    master, held, mean, square = testing.adamw(start, grads, dtype, torch.float32, 1e-6, 10.0)
    weights, exact_mean, exact_square = exact_adamw(start, grads, 1e-6, 10.0)

    assert float64.relative_error(master - start, weights - start) < 0.002
    assert float64.relative_error(mean, exact_mean) < 1e-6
    assert float64.relative_error(square, exact_square) < 1e-4
    nearest = master.to(dtype).float()
    assert torch.equal((held.float() - master).abs(), (nearest - master).abs())


def test_bfloat16_moments_are_right_on_average(device):
    """With rounding to nearest, the second moment would stop growing: each step adds too little."""
    start = torch.zeros(4096, device=device)
    grads = [torch.ones_like(start)] * 1000
    master, _, _, square = testing.adamw(start, grads, torch.bfloat16, torch.bfloat16, 1e-6, 0.0)
    weights, _, exact_square = exact_adamw(start, grads, 1e-6, 0.0)
    assert square.double().mean().item() == pytest.approx(exact_square.mean().item(), rel=0.005)
    assert master.double().mean().item() == pytest.approx(weights.mean().item(), rel=0.005)
