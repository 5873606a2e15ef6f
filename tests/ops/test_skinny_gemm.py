"""The kernels of small decode steps, against float64."""

import float64
import pytest
import torch
import torch.nn.functional as F
from inphase import _testing as testing
from test_packed import random_matrix
from test_quantised import make_inputs, round_blocks

pytestmark = pytest.mark.gpu

ROWS = [1, 3, 8, 9, 16, 17, 32, 33, 64]
# Outputs and inputs. Blocks get one strip or many passes, and rows end within a chunk.
SHAPES = [(8, 8), (264, 136), (1024, 3584), (8256, 1024), (2560, 9216), (40_016, 1096)]


@pytest.fixture(autouse=True)
def on_hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the skinny GEMM is for Hopper")


def randn(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def worst_row(actual, expected):
    return ((actual.double() - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_product_of_small_whole_numbers_is_exact(shape):
    weight = torch.randint(-4, 5, shape, device="cuda").bfloat16()
    for rows in ROWS:
        x = torch.randint(-4, 5, (rows, shape[1]), device="cuda").bfloat16()
        residual = torch.randint(-4, 5, (rows, shape[0]), device="cuda").bfloat16()
        exact = x.double() @ weight.double().T
        assert torch.equal(testing.skinny_gemm(x, weight, wide=True).double(), exact)
        added = testing.skinny_gemm(x, weight, residual=residual)
        assert torch.equal(added, (exact + residual).bfloat16())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_in_exact_mode_a_few_rows_have_the_bits_of_many(shape):
    x, weight, residual = randn(1000, shape[1]), randn(*shape), randn(1000, shape[0])
    plain, added = (testing.project(x, weight, each, True) for each in (None, residual))
    for rows in ROWS:
        assert torch.equal(testing.project(x[:rows], weight, None, True), plain[:rows])
        assert torch.equal(testing.project(x[:rows], weight, residual[:rows], True), added[:rows])


@pytest.mark.parametrize("rank", [0, 8, 96, 136])
@pytest.mark.parametrize("shape", [(16, 72), (272, 1096), (7168, 1024), (18_432, 2560)], ids=str)
def test_an_adapter_and_the_swiglu_run_in_the_same_kernel(shape, rank):
    x, weight, low, up = (
        torch.randint(-4, 5, size, device="cuda").bfloat16() / 16
        for size in ((64, shape[1]), shape, (64, rank), (shape[0], rank))
    )
    exact = (x.double() @ weight.double().T + low.double() @ up.double().T).bfloat16()
    for rows in ROWS:
        adapter = (low[:rows], up) if rank else None
        assert torch.equal(testing.skinny_gemm(x[:rows], weight, adapter=adapter), exact[:rows])
        gated = testing.skinny_gemm(x[:rows], weight, swiglu=True, adapter=adapter)
        assert worst_row(gated, swiglu(exact[:rows].double())) < 2**-8


@pytest.mark.parametrize("shape", [(272, 136), (1024, 3584), (12_352, 2560)], ids=str)
def test_fp8_rounds_as_training_does(shape):
    x, weight, residual, _ = make_inputs(64, shape[1], shape[0], "cuda")
    exact = round_blocks(x, 1, 128) @ round_blocks(weight, 128, 128).T
    for rows in ROWS:
        wide = testing.skinny_gemm(x[:rows], weight, wide=True, fp8=True)
        # Hopper adds up each run of FP8 products in about 14 bits.
        assert worst_row(wide, exact[:rows]) < 5e-4
    added = testing.skinny_gemm(x, weight, residual=residual, fp8=True)
    assert float64.relative_error(added, exact + residual) < 0.003
    gated = testing.skinny_gemm(x, weight, swiglu=True, fp8=True)
    assert float64.relative_error(gated, swiglu(exact)) < 0.005

    gate = randn(64, 8)
    weighed = (x.float() * gate[:, :1].float().sigmoid()).bfloat16()
    exact = round_blocks(weighed, 1, 128) @ round_blocks(weight, 128, 128).T
    for rows in (3, 64):
        wide = testing.skinny_gemm(x[:rows], weight, wide=True, fp8=True, gate=gate[:rows])
        assert float64.relative_error(wide, exact[:rows]) < 1e-3  # 0.03 if it weighs afterwards


PACKINGS = [
    ("int4", (1, 32)),
    ("int4", (1, 64)),
    ("int4", (1, 128)),
    ("int4", (1, 512)),
    ("fp4", (1, 32)),
    ("fp8", (128, 128)),
    ("fp8", (8, 32)),
    ("fp8", (1, 3000)),
    ("fp8-long-scales", (128, 128)),
]


@pytest.mark.parametrize(("encoding", "block"), PACKINGS, ids=str)
@pytest.mark.parametrize("shape", [(16, 992), (1040, 2976), (18_448, 1024)], ids=str)
def test_a_packed_weight_is_widened_to_its_very_values(shape, encoding, block):
    columns = shape[1] if "fp8" in encoding else -(-shape[1] // (2 * block[1])) * 2 * block[1]
    matrix, values = random_matrix(encoding, block, shape[0], columns, "cuda", plain_rows=24)
    picks = torch.eye(columns, device="cuda").bfloat16()
    for rows in (7, 16, 32, 64):
        parts = [testing.skinny_gemm(x, matrix, wide=True) for x in picks.split(rows)]
        assert torch.equal(torch.cat(parts), values.T.float())
    for rows in (65, 128, 160, 257, 512):  # on the widening GEMM
        assert torch.equal(torch.cat([matrix.project(x) for x in picks.split(rows)]), values.T)


@pytest.mark.parametrize(("encoding", "block"), [PACKINGS[n] for n in (0, 4, 5, 8)], ids=str)
@pytest.mark.parametrize("shape", [(8, 64), (200, 1088), (2560, 4096), (27_000, 576)], ids=str)
def test_the_widening_gemm_rounds_once_and_repeats_itself(shape, encoding, block):
    matrix, values = random_matrix(encoding, block, *shape, "cuda", plain_rows=8)
    x, residual = randn(512, shape[1]), randn(512, len(values)) * 50
    exact = x.double() @ values.double().T + residual
    for rows in (65, 96, 97, 192, 256, 300, 512):
        added = matrix.project(x[:rows], residual[:rows])
        assert worst_row(added, exact[:rows]) < 2**-8
        assert torch.equal(added, matrix.project(x[:rows], residual[:rows]))


@pytest.mark.parametrize(("encoding", "block"), [PACKINGS[n] for n in (0, 4, 5)], ids=str)
@pytest.mark.parametrize("rank", [0, 16, 136])
@pytest.mark.parametrize("shape", [(16, 64), (272, 1088), (2560, 4096), (9232, 576)], ids=str)
def test_a_packed_weight_has_the_fusions_of_a_plain_one(shape, rank, encoding, block):
    matrix, values = random_matrix(encoding, block, *shape, "cuda")
    mixed, mixed_values = random_matrix(encoding, block, *shape, "cuda", plain_rows=8)
    x, low, up = randn(64, shape[1]), randn(64, rank) * 8, randn(shape[0] + 8, rank)
    residual, following = randn(64, shape[0] + 8) * 50, next_branch(shape[0], 272)
    change = low.double() @ up.double().T
    exact = x.double() @ values.double().T + change[:, :-8]
    for rows in ROWS:
        adapter = (low[:rows], up) if rank else None
        added = testing.skinny_gemm(x[:rows], mixed, residual=residual[:rows], adapter=adapter)
        expected = x.double() @ mixed_values.double().T + change + residual
        assert worst_row(added, expected[:rows]) < 2**-8

        adapter = (low[:rows], up[:-8]) if rank else None
        wide = testing.skinny_gemm(x[:rows], matrix, wide=True, adapter=adapter)
        assert worst_row(wide, exact[:rows]) < 2e-5
        gated = testing.skinny_gemm(x[:rows], matrix, swiglu=True, adapter=adapter)
        assert worst_row(gated, swiglu(wide.bfloat16().double())) < 2**-8
        split = testing.skinny_gemm(x[:rows], matrix, adapter=adapter, next=following)
        assert worst_row(split, after_norm(wide.bfloat16(), *following)) < 0.012


def next_branch(width, outputs):
    return torch.randn(width, device="cuda") / 2, randn(outputs, width) / width**0.5


def after_norm(hidden, gain, weight):
    hidden = hidden.double()
    normed = hidden * (hidden.square().mean(1, keepdim=True) + 1e-6).rsqrt() * (1 + gain.double())
    return swiglu(normed @ weight.double().T)


@pytest.mark.parametrize("outputs", [272, 18_432])
@pytest.mark.parametrize("shape", [*(s for s in SHAPES[1:5] if s[0] <= 8192), (136, 72)], ids=str)
def test_a_norm_is_split_between_two_gemms(shape, outputs):
    weight, following = randn(*shape) / shape[1] ** 0.5, next_branch(shape[0], outputs)
    for rows in ROWS:
        # Each row has another size, and the first is so small that epsilon counts.
        sizes = torch.logspace(-3, 3, rows, device="cuda").bfloat16()[:, None]
        x, residual = randn(rows, shape[1]) * sizes, randn(rows, shape[0]) * sizes
        hidden = testing.skinny_gemm(x, weight, residual=residual)
        split = testing.skinny_gemm(x, weight, residual=residual, next=following)
        normed = testing.rms_norm(hidden, following[0], 1e-6, 1)[0]
        whole = testing.skinny_gemm(normed, following[1], swiglu=True)
        exact = after_norm(hidden, *following)
        assert worst_row(split, exact) < 0.012
        if outputs > 1000:  # enough values for the errors to settle
            assert worst_row(split, exact) < 1.2 * worst_row(whole, exact)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(
    ("experts", "per_token"), [(4, 4), (61, 3), (256, 8), (1024, 10), (96, 32)]
)
def test_routing_takes_the_likeliest_and_the_lower_of_two_equals(experts, per_token, normalise):
    logits = torch.randn(40, experts, device="cuda").mul(4).round() / 2
    choices, weights = testing.route_top_k(logits, per_token, normalise, 2.5, None)
    assert torch.equal(choices, logits.argsort(dim=1, descending=True, stable=True)[:, :per_token])
    exact = logits.double().softmax(1).gather(1, choices)
    exact /= exact.sum(1, keepdim=True) if normalise else 1
    torch.testing.assert_close(weights.double(), 2.5 * exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(("experts", "per_token"), [(61, 3), (256, 8)])
def test_a_selection_bias_steers_the_choice_but_not_the_weights(experts, per_token, normalise):
    logits, bias = torch.randn(40, experts, device="cuda"), torch.randn(experts, device="cuda") - 3
    choices, weights = testing.route_top_k(logits, per_token, normalise, 2.5, bias)
    scores = logits.double().sigmoid()
    assert torch.equal(choices, (scores + bias).topk(per_token).indices)
    exact = scores.gather(1, choices)
    exact /= exact.sum(1, keepdim=True) if normalise else 1
    torch.testing.assert_close(weights.double(), 2.5 * exact, rtol=1e-5, atol=0)


def test_a_row_of_nan_logits_gets_real_experts_and_nan_weights():
    logits = torch.full((1, 64), torch.nan, device="cuda")
    choices, weights = testing.route_top_k(logits, 4, True, 1.0, None)
    assert choices.tolist() == [[0, 1, 2, 3]]
    assert weights.isnan().all()


@pytest.mark.parametrize("rows", ROWS[:5])
@pytest.mark.parametrize("shape", [(5, 3, 72, 40), (24, 8, 2048, 512)], ids=str)
def test_experts_of_a_few_rows(shape, rows):
    experts, per_token, hidden, width = shape
    gate_up = randn(experts, 2 * width, hidden) / hidden**0.5
    down = randn(experts, hidden, width) / width**0.5
    x, residual, shared, gate = (randn(rows, columns) for columns in (hidden, hidden, hidden, 8))
    weights, choices = torch.rand(rows, experts, device="cuda").topk(per_token)

    inner = swiglu(torch.einsum("rh,eoh->reo", x.double(), gate_up.double()))
    outputs = torch.einsum("rei,ehi->reh", inner, down.double())
    routed = (outputs.take_along_dim(choices[..., None], 1) * weights[..., None]).sum(1)
    layer = x, choices, weights, gate_up.flatten(0, 1), down.flatten(0, 1), experts
    alone = testing.skinny_experts(*layer, None, None, None, None)
    assert float64.relative_error(alone, routed) < 0.006
    exact = routed + residual + shared.double() * gate[:, :1].double().sigmoid()
    whole = testing.skinny_experts(*layer, residual, shared, gate, None)
    assert float64.relative_error(whole, exact) < 0.006
    following = next_branch(hidden, 1024)
    split = testing.skinny_experts(*layer, residual, shared, gate, following)
    assert worst_row(split, after_norm(whole, *following)) < 0.012


@pytest.mark.parametrize(("encoding", "block"), [PACKINGS[n] for n in (1, 4, 5)], ids=str)
@pytest.mark.parametrize("shape", [(5, 3, 128, 384), (12, 8, 2048, 512)], ids=str)
def test_packed_experts_give_what_their_values_do(shape, encoding, block):
    experts, per_token, hidden, width = shape
    packed, plain = zip(
        random_matrix(encoding, block, experts * 2 * width, hidden, "cuda"),
        random_matrix(encoding, block, experts * hidden, width, "cuda"),
        strict=True,
    )
    for rows in ROWS[:5]:
        x = randn(rows, hidden) / hidden**0.5
        weights, choices = torch.rand(rows, experts, device="cuda").topk(per_token)
        actual, expected = (
            testing.skinny_experts(x, choices, weights, *each, experts, None, None, None, None)
            for each in (packed, plain)
        )
        assert worst_row(actual, expected.double()) < 0.002


@pytest.mark.parametrize("shape", [(5, 3, 128, 384), (12, 8, 2048, 512)], ids=str)
def test_experts_in_fp8_round_their_activations_as_training_does(shape):
    experts, per_token, hidden, width = shape
    packed, plain = zip(
        random_matrix("fp8", (128, 128), experts * 2 * width, hidden, "cuda"),
        random_matrix("fp8", (128, 128), experts * hidden, width, "cuda"),
        strict=True,
    )
    gate_up, down = (each.double().unflatten(0, (experts, -1)) for each in plain)
    for rows in ROWS[:5]:
        x = randn(rows, hidden) / hidden**0.5
        weights, choices = torch.rand(rows, experts, device="cuda").topk(per_token)
        first = torch.einsum("rh,eoh->reo", round_blocks(x, 1, 128), gate_up).bfloat16().double()
        factors = torch.zeros(rows, experts, device="cuda").scatter(1, choices, weights)
        inner = (swiglu(first).bfloat16().float() * factors[..., None]).bfloat16()
        rounded = round_blocks(inner.flatten(0, 1), 1, 128).view(inner.shape)
        exact = torch.einsum("rei,ehi->rh", rounded, down)
        actual = testing.skinny_experts(x, choices, weights, *packed, experts, fp8=True)
        assert worst_row(actual, exact) < 0.006  # 0.03 without either rounding
