"""The ops of a mixture of experts, and V4's small ones, against float64."""

import float64
import pytest
import torch
import torch.nn.functional as F
from inphase import _testing as testing


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(
    ("rows", "experts", "inputs", "outputs"),
    [(1, 64, 72, 40), (67, 9, 264, 136), (700, 5, 512, 328), (300, 2, 8, 1024)],
)
def test_the_three_products_by_expert(device, rows, experts, inputs, outputs):
    # Expert 1 gets nothing, and `experts` stands for one on another rank.
    choices = torch.randint(experts + 1, (rows, 3), device=device)
    choices[choices == 1] = 0
    x, weight, d_sums = (
        torch.randn(shape, device=device).bfloat16()
        for shape in ((rows, inputs), (experts * outputs, inputs), (rows, outputs))
    )
    wide_x, wide_weight = (t.double().requires_grad_() for t in (x, weight))
    counts = F.one_hot(choices, experts + 1).sum(1)[:, :experts].double()
    by_expert = (wide_x @ wide_weight.T).unflatten(1, (experts, outputs))
    expected = (by_expert * counts[:, :, None]).sum(1)
    expected.backward(d_sums.double())

    sums, d_x, grad = testing.expert_gemms(x, choices, experts, weight, d_sums)
    assert float64.relative_error(sums, expected) < 0.003
    assert float64.relative_error(d_x, wide_x.grad) < 0.003
    assert float64.relative_error(grad, wide_weight.grad) < 1e-5  # never rounded to bfloat16


@pytest.mark.parametrize("rows", [1, 130])
@pytest.mark.parametrize(("width", "limit"), [(24, 1.7), (520, torch.inf)])
def test_swiglu_with_a_limit_and_factors(device, rows, width, limit):
    def exact(x, factors):
        gate, up = x[:, :width].clamp(max=limit), x[:, width:].clamp(-limit, limit)
        return F.silu(gate) * up * factors[:, None]

    float64.assert_matches(
        lambda x, factors: testing.scaled_glu(x, factors, limit, 1, 0, 0, False),
        exact,
        {
            "x": 2 * torch.randn(rows, 2 * width, device=device).bfloat16(),
            "factors": torch.rand(rows, device=device),
        },
        tolerance=0.003,
    )


def geglu(x):
    gate, up = x.chunk(2, 1)
    return F.gelu(gate, approximate="tanh") * up


def gpt_oss_glu(x):
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


@pytest.mark.parametrize(
    ("exact", "terms"),
    [(geglu, (torch.inf, 1.595769, 0.071355, 0, False)), (gpt_oss_glu, (7, 1.702, 0, 1, True))],
)
def test_other_gated_units(device, exact, terms):
    inputs = {"x": 4 * torch.randn(130, 1040, device=device).bfloat16()}
    float64.assert_matches(lambda x: testing.scaled_glu(x, None, *terms), exact, inputs, 0.003)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "pairs"), [(64, 32), (192, 32), (24, 4)])
def test_rope_alone_on_strided_heads(device, interleaved, width, pairs):
    positions = torch.randint(500, (37,), device=device)
    frequencies = 1e4 ** -(torch.arange(pairs, device=device) / pairs)
    turns = 1.3 * torch.exp(1j * positions[:, None, None] * frequencies.double())
    low = torch.arange(width - 2 * pairs, width, 2) if interleaved else torch.arange(pairs)
    high = low + (1 if interleaved else pairs)

    def exact(x):
        heads = x[..., :width].clone()
        turned = torch.complex(heads[..., low], heads[..., high]) * turns
        heads[..., low], heads[..., high] = turned.real, turned.imag
        return heads

    float64.assert_matches(
        lambda x: testing.rotate_heads(x[..., :width], positions, frequencies, 1.3, interleaved),
        exact,
        {"x": torch.randn(37, 5, width + 8, device=device).bfloat16()},
        tolerance=0.003,
    )


@pytest.mark.parametrize("rounds", [1, 20])
def test_sinkhorn(device, rounds):
    def exact(logits):
        matrices = logits.softmax(2) + 1e-3
        for dim in [1] + [2, 1] * (rounds - 1):
            matrices = matrices / (matrices.sum(dim, keepdim=True) + 1e-3)
        return matrices

    float64.assert_matches(
        lambda logits: testing.sinkhorn(logits, rounds, 1e-3),
        exact,
        {"logits": 3 * torch.randn(300, 4, 4, device=device)},
        tolerance=1e-5,
    )


def test_the_grouped_projection_writes_its_rows_densely_with_no_copy(device):
    x = torch.randn(64, 4, 256, device=device).bfloat16()
    weights = torch.randn(4, 32, 256, device=device).bfloat16()
    out = testing.project_groups(x, weights)
    assert out.is_contiguous()
    expected = torch.einsum("tgd,grd->tgr", x.double(), weights.double())
    assert float64.relative_error(out, expected) < 0.003
    if device == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            testing.project_groups(x, weights)
        names = {event.name for event in profile.events()}
        assert "aten::bmm" in names
        assert not names & {"aten::copy_", "aten::clone"}
