"""Products that do the next op too, against float64.

The factors are multiples of powers of two, so every sum is exact, and has one right rounding.
"""

import float64
import pytest
import torch
from inphase import _testing as testing


def factors(rows, inputs, outputs, device, spread=3):
    x = torch.randint(-4, 5, (rows, inputs), device=device)
    weight = torch.randint(-4, 5, (outputs, inputs), device=device)
    unit = 2.0 ** torch.tensor(spread / (6.7 * inputs**0.5)).log2().round().item()
    return x.bfloat16(), weight.bfloat16() * unit


def rounded_product(x, weight):
    return (x.double() @ weight.double().T).bfloat16().double()


def assert_scores(x, weight, targets, temperature):
    logprobs, entropy, grads, factors = testing.score_gemm(x, weight, targets.int(), temperature)
    logits = rounded_product(x, weight).requires_grad_()
    all_logprobs = (logits / temperature).log_softmax(1)
    exact = all_logprobs.gather(1, targets[:, None])[:, 0]
    exact.sum().backward()
    torch.testing.assert_close(logprobs.double(), exact, rtol=1e-6, atol=2e-5)
    assert (entropy + (all_logprobs.exp() * all_logprobs).sum(1)).abs().max() < 2e-5
    errors = (grads.double() * factors[:, None] - logits.grad).norm(dim=1)
    assert (errors <= 0.004 * logits.grad.norm(dim=1) + 2e-6).all()


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize(
    "shape",
    [(1, 64, 8), (63, 72, 264), (129, 328, 1000), (300, 128, 20_008), (1300, 6144, 4360)],
    ids=str,
)
@pytest.mark.mostly_slow(quick=1)
def test_scores_and_grads_of_a_product(device, shape, temperature):
    x, weight = factors(*shape, device, spread=2)
    targets = torch.randint(shape[2], shape[:1], device=device)
    targets[::2] = rounded_product(x, weight).argmax(1)[::2]
    targets[1:2] = shape[2] - 1
    assert_scores(x, weight, targets, temperature)


def test_a_target_that_is_too_unlikely_for_float32(device):
    x, weight = factors(200, 64, 3000, device)
    x[[5, 170]] *= 16
    logits = rounded_product(x, weight)
    targets = logits.argmax(1)
    targets[[5, 170]] = logits.argmin(1)[[5, 170]]
    assert (logits[5].max() - logits[5].min()) > 200
    assert_scores(x, weight, targets, 1.0)


def test_a_certain_target_has_no_gradient_at_a_low_temperature(device):
    x, weight = (torch.randn(rows, 256, device=device).bfloat16() for rows in (100, 1000))
    best = rounded_product(x, weight).topk(2)
    logprobs, _, grads, factors = testing.score_gemm(x, weight, best.indices[:, 0].int(), 0.01)
    certain = best.values[:, 0] - best.values[:, 1] > 1
    assert certain.sum() > 50
    assert logprobs[certain].abs().max() < 1e-7
    assert (grads * factors[:, None])[certain].abs().max() < 1e-5


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(device):
    x, weight = factors(3, 64, 520, device)
    x[1, 7] = torch.nan
    targets = torch.zeros(3, dtype=torch.int32, device=device)
    logprobs = testing.score_gemm(x, weight, targets, 1.0)[0]
    assert logprobs.isfinite().tolist() == [True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 8, 256), (257, 328, 768), (4100, 72, 7168), (4100, 2048, 7168)], ids=str
)
def test_swiglu_of_a_product(shape):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernel is for Hopper")
    x, weight = factors(*shape, "cuda")
    gate_up, result = testing.swiglu_gemm(x, weight, True)
    assert torch.equal(gate_up.double(), rounded_product(x, weight))
    gate, up = gate_up.double().chunk(2, 1)
    assert float64.relative_error(result, torch.nn.functional.silu(gate) * up) < 0.003
    assert torch.equal(testing.swiglu_gemm(x, weight, False)[1], result)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 8, 128), (257, 328, 392), (4100, 72, 3592), (4100, 2048, 3584)], ids=str
)
def test_the_gradient_of_a_product_of_a_swiglu(shape):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernel is for Hopper")
    d_out, weight = factors(*shape, "cuda")
    down = weight.T.contiguous()
    gate_up = 3 * torch.randn(shape[0], 2 * shape[2], device="cuda", dtype=torch.bfloat16)
    exact = gate_up.double().requires_grad_()
    gate, up = exact.chunk(2, 1)
    (torch.nn.functional.silu(gate) * up).backward(rounded_product(d_out, weight))
    d_gate_up = testing.swiglu_backward_gemm(d_out, down, gate_up)
    torch.testing.assert_close(d_gate_up.double(), exact.grad, rtol=2**-8, atol=1e-3)
