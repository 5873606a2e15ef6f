"""Attention to picked keys, and the picking, against float64."""

import float64
import pytest
import torch
from inphase import _testing as testing

pytestmark = pytest.mark.usefixtures("kernel_set")


def random_picks(queries, keys, most, device):
    """Distinct ones, with gaps among them, and from one to `most` for a query."""
    picks = torch.rand(queries, keys).argsort()[:, :most]
    counts = torch.linspace(1, most, queries).round()[:, None]
    places = torch.arange(most)
    dropped = (places >= counts) | ((torch.rand(queries, most) < 0.2) & (places > 0))
    return picks.masked_fill(dropped, -1).to(device)


def probabilities(q, keys, picks, sinks, scale):
    """[queries, heads, keys]"""
    picked = (picks[:, :, None] == torch.arange(len(keys), device=q.device)).any(1)
    logits = (q @ keys.T * scale).masked_fill(~picked[:, None], -torch.inf)
    if sinks is None:
        return logits.softmax(2)
    return torch.cat([logits, sinks[:, None].expand(len(q), -1, 1)], 2).softmax(2)[:, :, :-1]


@pytest.mark.parametrize(("heads", "most"), [(128, 300), (5, 3), (72, 64)])
def test_latent_attention(device, heads, most):
    picks = random_picks(9, 400, most, device)
    float64.assert_matches(
        lambda q, keys: testing.sparse_attention(q, keys, None, picks, None, 512, 0.06)[0],
        lambda q, keys: probabilities(q, keys, picks, None, 0.06) @ keys[:, :512],
        {
            "q": torch.randn(9, heads, 576, device=device).bfloat16(),
            "keys": torch.randn(400, 576, device=device).bfloat16(),
        },
        tolerance=0.006,
    )


@pytest.mark.parametrize(("heads", "width"), [(64, 512), (19, 40)])
def test_two_tables_with_sinks(device, heads, width):
    picks = random_picks(20, 350, 270, device)
    scale = width**-0.5
    inputs = {
        "q": torch.randn(20, heads, width, device=device).bfloat16(),
        "first": torch.randn(150, width, device=device).bfloat16(),
        "second": torch.randn(200, width, device=device).bfloat16(),
        "sinks": 2 * torch.randn(heads, device=device),
    }

    def ours(q, first, second, sinks):
        return testing.sparse_attention(q, first, second, picks, sinks, width, scale)

    def exact(q, first, second, sinks):
        keys = torch.cat([first, second])
        weights = probabilities(q, keys, picks, sinks, scale)
        return weights @ keys, weights.sum(1).gather(1, picks.clamp(min=0)) * (picks >= 0)

    float64.assert_matches(lambda **x: ours(**x)[0], lambda **x: exact(**x)[0], inputs, 0.006)
    head_sums = ours(**inputs)[1][:, : picks.size(1)]
    expected = exact(**{name: x.double() for name, x in inputs.items()})[1]
    assert float64.relative_error(head_sums, expected) < 0.003


def test_the_indexer_picks_the_best_of_each_query_s_candidates(device):
    lengths, top_k = [3, 290, 1, 141], 37
    firsts = [sum(lengths[:n]) for n, length in enumerate(lengths) for _ in range(length)]
    counts = [count for length in lengths for count in range(length)]
    rows = torch.randperm(len(counts), device=device).int()
    queries = torch.randn(len(counts), 64, 128, device=device).bfloat16()
    weights = torch.randn(len(counts), 64, device=device)
    keys = torch.randn(len(counts), 128, device=device).bfloat16()

    picks = testing.top_k_keys(queries, weights, keys, rows, firsts, counts, top_k).tolist()
    products = (queries.double() @ keys.double().T).relu()
    scores = torch.einsum("qh,qhk->qk", weights.double(), products).cpu()
    for own, first, count, picked in zip(scores, firsts, counts, picks, strict=True):
        candidates = rows[first : first + count].long().cpu()
        best = candidates[own[candidates].argsort(descending=True)[:top_k]].tolist()
        assert sorted(picked[: len(best)]) == sorted(best)
        assert set(picked[len(best) :]) <= {-1}
