"""The conv, gates, gated norm, RoPE and attention kernels, in the two ops that chain them."""

import float64
import pytest
import torch
from inphase import _testing as testing

# Several kernels in a row each round their result to bfloat16.
CHAIN_TOLERANCE = 0.01

TREES = {
    **{str(length): [(length, -1)] for length in (1, 63, 64, 65, 2100)},
    "packed": [(65, -1), (1, -1), (64, -1), (2, -1), (200, -1), (63, -1)],
    "shared": [(70, -1), (9, -1), (2, -1), (65, 0), (1, 0), (30, 2), (4, 2), (5, 4)],
}


def delta_net_inputs(tree, device, key_heads, heads):
    conv_columns = (2 * key_heads + heads) * 128
    inputs = {
        "projected": torch.randn(
            sum(n for n, _ in tree), conv_columns + heads * 128 + 64
        ).bfloat16(),
        "conv": torch.randn(conv_columns, 1, 4) / 2,
        "a_log": torch.randn(heads) / 4 - 4,
        "dt_bias": torch.randn(heads),
        "norm": torch.randn(128),
    }
    return {name: x.to(device) for name, x in inputs.items()}


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
@pytest.mark.mostly_slow(quick=1)
def test_delta_net(device, tree):
    # The gradients of a_log and dt_bias are one cancelling sum a head, so the kernels get many.
    key_heads, heads = (16, 32) if device == "cuda" else (2, 4)
    tolerance = CHAIN_TOLERANCE if device == "cuda" else 1e-4

    def ours(projected, **weights):
        return testing.delta_net(projected, list(weights.values()), key_heads, tree)

    def exact(projected, **weights):
        def alone(rows):
            return float64.delta_net(rows, **weights, key_heads=key_heads)

        return float64.over_tree(alone, projected, tree)

    inputs = delta_net_inputs(tree, device, key_heads, heads)
    if device == "cpu":
        inputs["projected"] = inputs["projected"].float()
    if tree == [(1, -1)]:
        # The norm undoes any scaling of a lone token's output, so there is little gradient left.
        actual, expected = (
            ours(**inputs),
            exact(**{k: x.double().requires_grad_() for k, x in inputs.items()}),
        )
        assert float64.relative_error(actual, expected) <= tolerance
    else:
        float64.assert_matches(ours, exact, inputs, tolerance)


def test_delta_net_takes_a_strided_gradient(device):
    tree = TREES["packed"]
    projected, *weights = delta_net_inputs(tree, device, 1, 2).values()
    projected.requires_grad_()
    strided = torch.randn(256, len(projected), device=device).bfloat16().T

    def gradient(pull):
        return torch.autograd.grad(testing.delta_net(projected, weights, 1, tree), projected, pull)

    expected = gradient(strided.contiguous())[0].double()
    assert float64.relative_error(gradient(strided)[0], expected) < 1e-3


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
@pytest.mark.parametrize(
    ("heads", "pairs", "gated", "normed"),
    [
        ((8, 2, 256), 32, True, True),
        ((4, 2, 128), 64, False, True),
        ((3, 3, 64), 32, False, False),
        ((3, 3, 256), 32, False, False),
    ],
    ids=["qwen3.5", "qwen3", "llama", "glm"],
)
@pytest.mark.parametrize("exact_mode", [False, True], ids=["fast", "exact"])
@pytest.mark.mostly_slow(quick=5)
def test_attention(device, kernel_set, exact_mode, tree, heads, pairs, gated, normed):
    if exact_mode and tree is TREES["shared"]:
        tree = [(128, -1), (9, -1), (64, 0), (1, 0), (70, 2)]  # children start at a chunk's edge
    query_heads, key_heads, width = heads
    columns = (query_heads * (1 + gated) + 2 * key_heads) * width
    frequencies = 1e4 ** -(torch.arange(pairs, device=device) / pairs)
    inputs = {"projected": torch.randn(sum(n for n, _ in tree), columns, device=device).bfloat16()}
    # A lone token attends to itself whatever q and k are, so their norms get no gradient.
    fixed = [torch.randn(width, device=device) / 4 for _ in range(2 * normed)]
    if normed and tree != [(1, -1)]:
        inputs |= {"query_norm": fixed[0], "key_norm": fixed[1]}

    def ours(projected, **norms):
        return testing.attention(
            projected, [*norms.values()] or fixed, frequencies, heads, gated, tree, exact_mode
        )

    def exact(projected, **norms):
        def alone(rows):
            return float64.attention(rows, [*norms.values()] or fixed, frequencies, heads, gated)

        return float64.over_tree(alone, projected, tree)

    float64.assert_matches(ours, exact, inputs, CHAIN_TOLERANCE)


@pytest.mark.parametrize("tree", ["packed", "shared"])
@pytest.mark.parametrize(("width", "window"), [(64, 0), (64, 128), (128, 5), (256, 70), (256, 0)])
def test_attention_with_a_window_and_sinks(device, kernel_set, tree, width, window):
    tree, heads = TREES[tree], (8, 2, width)
    layer = [], 1e4 ** -(torch.arange(32, device=device) / 32), heads, False

    def ours(projected, sinks):
        return testing.attention(projected, *layer, tree, window=window, sinks=sinks)

    def exact(projected, sinks):
        return float64.over_tree(
            lambda rows: float64.attention(rows, *layer, window, sinks), projected, tree
        )

    projected = torch.randn(sum(n for n, _ in tree), 12 * width, device=device).bfloat16()
    inputs = {"projected": projected, "sinks": 2 + torch.randn(8, device=device)}
    float64.assert_matches(ours, exact, inputs, CHAIN_TOLERANCE)
