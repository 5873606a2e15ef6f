"""The ops' definitions in plain float64 PyTorch, one sequence at a time, and how to compare."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

BF16_TOLERANCE = 0.006


def relative_error(actual, expected):
    difference = (actual.double() - expected).norm()
    return 0.0 if difference == 0 else (difference / expected.norm()).item()


def assert_matches(ours, exact, inputs, tolerance=BF16_TOLERANCE):
    """Compares the outputs of two functions of `inputs`, and every gradient. Returns the errors."""
    narrow = {name: x.detach().clone().requires_grad_() for name, x in inputs.items()}
    wide = {name: x.detach().double().requires_grad_() for name, x in inputs.items()}
    outputs, expected = ours(**narrow), exact(**wide)
    if isinstance(outputs, torch.Tensor):
        outputs, expected = [outputs], [expected]
    pulls = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, pulls)
    torch.autograd.backward(expected, [pull.double() for pull in pulls])

    pairs = zip(outputs, expected, strict=True)
    errors = {f"output {i}": relative_error(*pair) for i, pair in enumerate(pairs)}
    errors |= {name: relative_error(narrow[name].grad, wide[name].grad) for name in inputs}
    print({name: round(error, 5) for name, error in errors.items()})
    assert all(error <= tolerance for error in errors.values()), errors
    return errors


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def l2_normalize(x):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _recur(state, *tokens):
    outputs = []
    for q, k, v, g, beta in zip(*(x.unbind() for x in tokens), strict=True):
        state = state * g.exp()[:, None, None]
        error = v - (k[:, :, None] * state).sum(1)
        state = state + k[:, :, None] * (beta[:, None] * error)[:, None, :]
        outputs.append((q[:, :, None] * state).sum(1))
    return torch.stack(outputs), state


def token_recurrence(q, k, v, g, beta, state=None, normalize=True):
    """The gated delta rule over [tokens, heads, width]; the state is [heads, key, value]."""
    if normalize:
        q, k = l2_normalize(q), l2_normalize(k)
    q, k = (x.repeat_interleave(v.size(1) // x.size(1), 1) for x in (q * q.size(2) ** -0.5, k))
    if state is None:
        state = v.new_zeros(v.size(1), k.size(2), v.size(2))
    outputs = []
    # Recomputing in pieces keeps a few states in memory, and not one for every token.
    for piece in zip(*(x.split(128) for x in (q, k, v, g, beta)), strict=True):
        output, state = checkpoint(_recur, state, *piece, use_reentrant=True)
        outputs.append(output)
    return torch.cat(outputs), state


def delta_net(projected, conv, a_log, dt_bias, norm, key_heads):
    heads, width = len(a_log), len(norm)
    keys, values = key_heads * width, heads * width
    used = projected[:, : 2 * (keys + values + heads)]
    qkv, z, b, a = used.split([2 * keys + values, values, heads, heads], 1)
    qkv = F.conv1d(F.pad(qkv.T, (conv.size(2) - 1, 0)), conv, groups=len(conv)).T
    q, k, v = (x.unflatten(1, (-1, width)) for x in F.silu(qkv).split([keys, keys, values], 1))
    mixed, _ = token_recurrence(q, k, v, -a_log.exp() * F.softplus(a + dt_bias), b.sigmoid())
    return rms_norm(mixed, norm).flatten(1) * F.silu(z)


def attention(projected, norms, frequencies, heads, gated, window=0, sinks=None):
    query_heads, key_heads, width = heads
    q, k, v = projected.split([query_heads * width * (1 + gated), *[key_heads * width] * 2], 1)
    q, *gate = q.unflatten(1, (query_heads, -1, width)).unbind(2)
    k, v = k.unflatten(1, (-1, width)), v.unflatten(1, (-1, width))
    if norms:
        q, k = rms_norm(q, 1 + norms[0]), rms_norm(k, 1 + norms[1])

    positions = torch.arange(len(q), device=q.device)
    turn = torch.exp(1j * positions[:, None, None] * frequencies.double())
    pairs = len(frequencies)

    def rotate(x):
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * turn
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

    k, v = (x.repeat_interleave(query_heads // key_heads, 1) for x in (rotate(k), v))
    scores = torch.einsum("qhd,khd->hqk", rotate(q), k) * width**-0.5
    scores = scores.masked_fill(positions[:, None] < positions, -torch.inf)
    if window:
        scores = scores.masked_fill(positions[:, None] >= positions + window, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v)
    return (mixed * gate[0].sigmoid() if gated else mixed).flatten(1)


def over_tree(function, rows, tree):
    """Applies `function` to each segment after its ancestors. `tree` lists (length, parent)."""
    sequences, outputs = [], []
    for own, (length, parent) in zip(rows.split([n for n, _ in tree]), tree, strict=True):
        sequences.append(own if parent < 0 else torch.cat([sequences[parent], own]))
        outputs.append(function(sequences[-1])[-length:])
    return torch.cat(outputs)
