"""The decode steps: against float64, and in exact mode against the bits of the packed pass."""

import float64
import pytest
import torch
from inphase import _testing as testing
from test_mixers import CHAIN_TOLERANCE, delta_net_inputs

# The sequence's length, and how much of it is prefilled.
SPLITS = [(1, 0), (63, 1), (64, 63), (65, 0), (200, 64), (200, 65), (2100, 1950)]
ATTENTION = {
    "qwen3.5": ((8, 2, 256), 32, True),
    "ungrouped": ((1, 1, 256), 32, True),
    "qwen3": ((4, 2, 128), 64, False),
    "12-to-1": ((12, 1, 64), 32, False),
}


def delta_net_and_oracle(device, length):
    tree = [(length, -1)]
    # A first token's output hangs on one small q . k a head, so bfloat16 needs many heads.
    key_heads = 16 if device == "cuda" else 2
    projected, *weights = delta_net_inputs(tree, device, key_heads, 2 * key_heads).values()
    if device == "cpu":
        projected = projected.float()

    def run(**options):
        return testing.delta_net(projected, weights, key_heads, tree, **options)

    def oracle():
        wide = [x.double().requires_grad_() for x in (projected, *weights)]
        return float64.delta_net(*wide, key_heads=key_heads)

    return run, oracle


def attention_and_oracle(device, length, heads, pairs, gated, **more):
    query_heads, key_heads, width = heads
    columns = (query_heads * (1 + gated) + 2 * key_heads) * width
    projected = torch.randn(length, columns, device=device).bfloat16()
    norms = [torch.randn(width, device=device) / 4 for _ in range(2)]
    layer = norms, 1e4 ** -(torch.arange(pairs, device=device) / pairs), heads, gated

    def run(**options):
        return testing.attention(projected, *layer, [(length, -1)], **options, **more)

    return run, lambda: float64.attention(projected.double(), *layer, **more)


@pytest.fixture(params=["delta-net", *ATTENTION])
def mixer(request, device):
    if request.param == "delta-net":
        return lambda length: delta_net_and_oracle(device, length)
    return lambda length: attention_and_oracle(device, length, *ATTENTION[request.param])


@pytest.mark.parametrize(("length", "prefilled"), SPLITS)
@pytest.mark.mostly_slow(quick=6)
def test_decode_steps(mixer, length, prefilled):
    run, oracle = mixer(length)
    error = float64.relative_error(run(prefilled=prefilled)[prefilled:], oracle()[prefilled:])
    print({"output": round(error, 5)})
    assert error <= CHAIN_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize(("length", "prefilled"), [(200, 0), (330, 67)])
def test_wrong_guesses_leave_no_trace(mixer, length, prefilled, width):
    run, oracle = mixer(length)
    drafted, plain = (run(prefilled=prefilled, draft_width=own)[prefilled:] for own in (width, 0))
    assert float64.relative_error(drafted, oracle()[prefilled:]) <= CHAIN_TOLERANCE
    # Row by row, they differ by less than a step of bfloat16.
    assert ((drafted - plain).float().norm(dim=1) / plain.float().norm(dim=1)).max() < 2**-7


@pytest.mark.parametrize("prefilled", [0, 300])
@pytest.mark.parametrize(("width", "window"), [(64, 0), (64, 128), (128, 9), (256, 65)])
def test_decoding_with_sinks_goes_round_a_window_s_ring(device, width, window, prefilled):
    sinks = 2 + torch.randn(12, device=device)
    layer = (12, 1, width), 32, False
    run, oracle = attention_and_oracle(device, 450, *layer, window=window, sinks=sinks)
    for draft_width in (0, 4) if device == "cuda" else (0,):
        actual, expected = run(prefilled=prefilled, draft_width=draft_width), oracle()
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() <= 2 * CHAIN_TOLERANCE  # row by row, so that one wrong key shows


@pytest.mark.parametrize(("length", "prefilled"), SPLITS)
def test_exact_decode_steps_have_the_bits_of_the_packed_pass(kernel_set, mixer, length, prefilled):
    run, _ = mixer(length)
    packed, decoded = run(exact=True), run(exact=True, prefilled=prefilled)
    assert (packed != decoded).any(1).nonzero().flatten().tolist() == []


@pytest.mark.gpu
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [(8256, 1024), (1024, 3584), (2560, 9216), (248320, 1024), (8, 4096), (1024, 24), (264, 136)],
)
def test_an_exact_product_gives_a_row_the_same_bits_in_any_batch(outputs, inputs, residual):
    x, weight, added = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((4099, inputs), (outputs, inputs), (4099, outputs))
    )

    def product(rows):
        return testing.project(x[:rows], weight, added[:rows] if residual else None, True)

    whole = product(len(x))
    sizes = [1, 2, 3, 4, 8, 16, 17, 32, 48, 64, 96, 128, 160, 192, 224, 256, 1000]
    assert [rows for rows in sizes if not torch.equal(product(rows), whole[:rows])] == []
