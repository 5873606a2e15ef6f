"""Log-probabilities, entropy, their gradient and sampling, against float64."""

import float64
import pytest
import torch
from inphase import _testing as testing

DISTRIBUTIONS = [(1.0, 1.0, 0), (0.6, 1.0, 0), (1.0, 1.0, 2), (0.8, 0.9, 0), (1.3, 0.7, 50)]
SHAPES = [(1, 248_320), (63, 8), (64, 4096), (65, 20_008), (2100, 1000)]


def kept_tokens(logits, temperature, top_p, top_k):
    """Keeps the likeliest tokens until they are enough, and whatever ties with the last."""
    kept = torch.ones_like(logits, dtype=torch.bool)
    if top_k:
        kept = logits >= logits.topk(min(top_k, logits.size(1))).values[:, -1:]
    if top_p < 1:
        ranked = logits.masked_fill(~kept, -torch.inf).sort(descending=True).values
        needed = ((ranked / temperature).softmax(1).cumsum(1) < top_p).sum(1, keepdim=True)
        kept = logits >= ranked.gather(1, needed)
    return kept


def make_logits(shape, device):
    return (3 * torch.randn(shape, device=device) + 5).bfloat16()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=str)
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.mostly_slow(quick=15)
def test_scores_and_their_gradient(device, shape, distribution, with_entropy):
    logits = make_logits(shape, device)
    targets = torch.randint(shape[1], (shape[0], 1), device=device)
    targets[::2] = logits.argmax(1, keepdim=True)[::2]
    d_logprobs, d_entropy = torch.randn(2, shape[0], device=device)
    logprobs, entropy, grad = testing.score_tokens(
        logits, targets[:, 0].int(), d_logprobs, d_entropy if with_entropy else None, *distribution
    )

    wide = logits.double().requires_grad_()
    scaled = wide / distribution[0]
    kept = kept_tokens(wide.detach(), *distribution).scatter(1, targets, True)
    exact = scaled.masked_fill(~kept, -torch.inf).log_softmax(1).gather(1, targets)[:, 0]
    exact_entropy = -(scaled.softmax(1) * scaled.log_softmax(1)).sum(1)
    (exact * d_logprobs + with_entropy * exact_entropy * d_entropy).sum().backward()

    assert (logprobs - exact).abs().max() < 2e-5
    assert (entropy - exact_entropy).abs().max() < 2e-5
    assert float64.relative_error(grad, wide.grad) < 0.004


@pytest.mark.parametrize("spread", [0.1, 10, 100])
def test_the_gradient_of_each_row_however_unlikely_its_target(device, spread):
    """Logits rise along the row, so a kernel that writes as it reads must keep rescaling."""
    logits = (spread * torch.randn(64, 70_000, device=device)).sort().values.bfloat16()
    targets = torch.linspace(0, 69_000, 64, device=device).int()
    pulls = torch.full((64,), 1e-7, device=device)
    logprobs, _, grad = testing.score_tokens(logits, targets, pulls, None, 1.0, 1.0, 0)
    assert torch.equal(logprobs, testing.score_tokens(logits, targets, pulls, pulls, 1, 1, 0)[0])

    chosen = torch.nn.functional.one_hot(targets.long(), 70_000)
    exact = 1e-7 * (chosen - logits.double().softmax(1))
    assert ((grad - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.004
    assert (grad.double().sum(1) / 1e-7).abs().max() < 0.008


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=str)
def test_sampling_inverts_the_cumulative_distribution(device, shape, distribution):
    logits = make_logits(shape, device)
    uniforms = torch.rand(shape[0], device=device)
    uniforms[1:2], uniforms[2:3] = 0, 1 - 2**-24
    tokens, logprobs = testing.sample_tokens(logits, uniforms, *distribution)

    kept = kept_tokens(logits.double(), *distribution)
    exact = (logits.double() / distribution[0]).masked_fill(~kept, -torch.inf).log_softmax(1)
    index = tokens.long()[:, None]
    chosen = exact.gather(1, index)[:, 0]
    through = exact.exp().cumsum(1).gather(1, index)[:, 0]
    assert (logprobs - chosen).abs().max() < 2e-5
    assert (uniforms < through + 1e-5).all()
    assert (uniforms > through - chosen.exp() - 1e-5).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_greedy_takes_the_first_likeliest_token(device, shape):
    logits = make_logits(shape, device)
    logits[:, -1] = logits.max(1).values
    uniforms = torch.rand(shape[0], device=device)
    tokens, logprobs = testing.sample_tokens(logits, uniforms, 0.0, 1.0, 0)
    assert torch.equal(tokens.long().cpu(), logits.cpu().argmax(1))
    assert (logprobs - logits.double().log_softmax(1).max(1).values).abs().max() < 2e-5


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=str)
def test_logits_that_are_not_numbers_still_give_a_token(device, distribution):
    logits = torch.full((3, 5000), torch.nan, device=device).bfloat16()
    tokens, logprobs = testing.sample_tokens(logits, torch.rand(3, device=device), *distribution)
    assert ((tokens >= 0) & (tokens < 5000)).all()
    assert logprobs.isnan().all()
