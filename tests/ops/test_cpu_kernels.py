"""The CPU's kernels in float32 against float64, at widths that leave every loop a tail."""

import os
import platform
import subprocess
import sys
from itertools import accumulate

import float64
import pytest
import torch
import torch.nn.functional as F
from inphase import _testing as testing
from inphase.ops import gated_delta_rule
from test_logits import DISTRIBUTIONS, kept_tokens
from test_mixers import TREES

LENGTHS = [1, 63, 64, 65, 2100]
TOLERANCE = 2e-6
# Gradients that sum over a whole sequence cancel, and lose digits.
CHAIN_TOLERANCE = 5e-5


@pytest.fixture(autouse=True)
def cpu_only(device):
    if device != "cpu":
        pytest.skip("tests the CPU's kernels")


@pytest.mark.parametrize("rows", LENGTHS)
@pytest.mark.parametrize(("width", "offset"), [(3, 0), (37, 1), (1024, 1)])
def test_rms_norm(rows, width, offset):
    float64.assert_matches(
        lambda x, weight: testing.rms_norm(x, weight, 1e-6, offset)[0],
        lambda x, weight: float64.rms_norm(x, weight + offset),
        {"x": torch.randn(rows, width), "weight": torch.randn(width)},
        TOLERANCE,
    )


@pytest.mark.parametrize("rows", LENGTHS)
@pytest.mark.parametrize(("width", "spread"), [(3, 1), (37, 3), (256, 100)])
def test_swiglu(rows, width, spread):
    float64.assert_matches(
        lambda x: testing.swiglu(x),
        lambda x: F.silu(x[:, :width]) * x[:, width:],
        {"x": spread * torch.randn(rows, 2 * width)},
        TOLERANCE,
    )


def sliced_operands(rows, inputs, outputs, dtype):
    """x and the residual are column slices of wider tensors."""
    x = torch.randn(rows, inputs + 5).to(dtype)[:, 2:-3]
    residual = torch.randn(rows, outputs + 3).to(dtype)[:, 1:-2]
    return x, torch.randn(outputs, inputs).to(dtype), residual


@pytest.mark.parametrize("rows", LENGTHS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 7), (37, 1), (75, 131), (1100, 64)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, TOLERANCE), (torch.bfloat16, 4e-3)]
)
def test_a_product_of_column_slices(rows, inputs, outputs, dtype, tolerance):
    x, weight, residual = sliced_operands(rows, inputs, outputs, dtype)
    expected = x.double() @ weight.double().T
    for added, total in [(None, expected), (residual, expected + residual)]:
        assert float64.relative_error(testing.project(x, weight, added, True), total) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_gives_a_row_the_same_bits_in_any_batch(dtype):
    x, weight, residual = sliced_operands(800, 1100, 131, dtype)
    whole = testing.project(x, weight, residual, True)
    for first, count in [(0, 1), (799, 1), (3, 2), (5, 5), (1, 7), (380, 64), (7, 385)]:
        rows = slice(first, first + count)
        assert torch.equal(testing.project(x[rows], weight, residual[rows], True), whole[rows])


@pytest.mark.parametrize("lengths", [*([n] for n in LENGTHS), [33, 1, 32, 70]], ids=str)
@pytest.mark.parametrize(("key_width", "value_width"), [(5, 3), (19, 37), (128, 64)])
@pytest.mark.parametrize("decay", [0.001, 8])
@pytest.mark.mostly_slow(quick=4)
def test_delta_rule(lengths, key_width, value_width, decay):
    tokens = sum(lengths)
    inputs = {
        "q": torch.randn(tokens, 2, key_width),
        "k": torch.randn(tokens, 2, key_width),
        "v": torch.randn(tokens, 4, value_width),
        "g": -decay * torch.rand(tokens, 4),
        "beta": torch.rand(tokens, 4),
        "state": torch.randn(len(lengths), 4, key_width, value_width),
    }

    def ours(state, **rows):
        output, final = gated_delta_rule(
            **{name: x[None] for name, x in rows.items()},
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=torch.tensor([0, *accumulate(lengths)]),
        )
        return output[0], final

    def exact(state, **rows):
        sequences = zip(*(x.split(lengths) for x in rows.values()), state.unbind(), strict=True)
        outputs, finals = zip(*(float64.token_recurrence(*s) for s in sequences), strict=True)
        return torch.cat(outputs), torch.stack(finals)

    float64.assert_matches(ours, exact, inputs, 5 * TOLERANCE)


def delta_net_inputs(rows, width, taps):
    conv_columns = (2 * 2 + 6) * width
    return {
        "projected": torch.randn(rows, conv_columns + 6 * (width + 2) + 1),
        "conv": torch.randn(conv_columns, 1, taps) / 2,
        "a_log": torch.randn(6) / 4 - 4,
        "dt_bias": torch.randn(6),
        "norm": torch.randn(width),
    }


@pytest.mark.parametrize("name", [name for name in TREES if name != "1"])
@pytest.mark.parametrize(("width", "taps"), [(7, 1), (21, 4), (37, 3)])
@pytest.mark.mostly_slow(quick=4)
def test_delta_net(name, width, taps):
    tree = TREES[name]

    def exact(projected, **weights):
        def alone(rows):
            return float64.delta_net(rows, **weights, key_heads=2)

        return float64.over_tree(alone, projected, tree)

    float64.assert_matches(
        lambda projected, **weights: testing.delta_net(projected, [*weights.values()], 2, tree),
        exact,
        delta_net_inputs(sum(length for length, _ in tree), width, taps),
        CHAIN_TOLERANCE,
    )


def attention_inputs(rows, heads, gated):
    query_heads, key_heads, width = heads
    projected = torch.randn(rows, (query_heads * (1 + gated) + 2 * key_heads) * width)
    return projected, [torch.randn(width) / 4 for _ in range(2)]


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
@pytest.mark.parametrize(
    ("heads", "pairs", "gated"), [((3, 1, 7), 3, True), ((2, 2, 70), 19, False)]
)
def test_attention(tree, heads, pairs, gated):
    # Powers of two times a position are exact, so that rounded angles do not hide other errors.
    frequencies = 0.5 ** torch.arange(pairs)
    projected, norms = attention_inputs(sum(length for length, _ in tree), heads, gated)
    inputs = {"projected": projected}
    # A lone token attends to itself whatever q and k are, so their norms get no gradient.
    if len(projected) > 1:
        inputs |= {"query_norm": norms[0], "key_norm": norms[1]}

    def ours(projected, **given):
        layer = [*given.values()] or norms, frequencies, heads, gated
        return testing.attention(projected, *layer, tree)

    def exact(projected, **given):
        layer = [*given.values()] or norms, frequencies, heads, gated
        return float64.over_tree(lambda rows: float64.attention(rows, *layer), projected, tree)

    float64.assert_matches(ours, exact, inputs, 5 * TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mixer", ["delta-net", "attention"])
def test_a_mixer_gives_the_same_bits_however_a_sequence_is_cut(mixer, dtype):
    length = 600
    if mixer == "delta-net":
        projected, *weights = delta_net_inputs(length, 21, 4).values()
        run, layer = testing.delta_net, (weights, 2)
    else:
        projected, norms = attention_inputs(length, (6, 2, 22), True)
        run, layer = testing.attention, (norms, torch.rand(5), (6, 2, 22), True)
    arguments = projected.to(dtype), *layer

    whole = run(*arguments, [(length, -1)], exact=True)
    assert torch.equal(run(*arguments, [(2, -1), (1, 0), (530, 1), (67, 2)], exact=True), whole)
    for prefilled in (0, 45):
        assert torch.equal(run(*arguments, [], exact=True, prefilled=prefilled), whole)


@pytest.mark.parametrize("shape", [(1, 50_021), (63, 1), (64, 3), (65, 259), (2100, 37)], ids=str)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=str)
def test_scores_their_gradient_and_sampling(shape, distribution):
    logits = 3 * torch.randn(shape) - 2
    targets = torch.randint(shape[1], (shape[0], 1))
    d_logprobs, d_entropy = torch.randn(2, shape[0])
    logprobs, entropy, grad = testing.score_tokens(
        logits, targets[:, 0].int(), d_logprobs, d_entropy, *distribution
    )

    wide = logits.double().requires_grad_()
    scaled = wide / distribution[0]
    kept = kept_tokens(wide.detach(), *distribution)
    with_target = scaled.masked_fill(~kept.scatter(1, targets, True), -torch.inf)
    exact = with_target.log_softmax(1).gather(1, targets)[:, 0]
    exact_entropy = -(scaled.softmax(1) * scaled.log_softmax(1)).sum(1)
    (exact * d_logprobs + exact_entropy * d_entropy).sum().backward()
    assert (logprobs - exact).abs().max() < 1e-5
    assert (entropy - exact_entropy).abs().max() < 1e-5
    assert (grad - wide.grad).abs().max() < 2e-5

    uniforms = torch.rand(shape[0])
    tokens, _ = testing.sample_tokens(logits, uniforms, *distribution)
    cumulative = scaled.detach().masked_fill(~kept, -torch.inf).softmax(1).cumsum(1)
    assert torch.equal(tokens.long(), (cumulative <= uniforms[:, None]).sum(1))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="has one instruction set")
@pytest.mark.parametrize("capability", ["default", "avx2"])
@pytest.mark.slow
def test_older_instruction_sets(capability):
    if torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX", capability.upper()):
        pytest.skip("the other tests ran on this one, or it is missing")
    chosen = "not older_instruction_sets and not 2100"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen],
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability},
        check=True,
    )
