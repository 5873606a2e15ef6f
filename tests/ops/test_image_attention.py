"""The vision tower's attention against float64."""

import itertools

import float64
import pytest
import torch
from inphase import _testing as testing

HEADS = 3


def inputs(lengths, width, device):
    rows = sum(lengths)
    angles = 30 * torch.rand(rows, width // 2, device=device)
    projected = torch.randn(rows, 3 * HEADS * width, device=device).bfloat16()
    return projected, torch.stack([angles.cos(), angles.sin()], 1)


def edges_of(lengths):
    return [0, *itertools.accumulate(lengths)]


def definition(projected, cos_sin, lengths):
    q, k, v = projected.unflatten(1, (3, HEADS, -1)).permute(1, 2, 0, 3)
    turns = torch.complex(*cos_sin.double().unbind(1))
    q, k = (torch.view_as_real(torch.complex(*x.chunk(2, 2)) * turns).flatten(2) for x in (q, k))
    images = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
    mixed = [(q @ k.mT / v.size(2) ** 0.5).softmax(2) @ v for q, k, v in images]
    return torch.cat(mixed, 1).transpose(0, 1).flatten(1)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("width", [16, 64, 72, 128])
@pytest.mark.parametrize("lengths", [[4], [64, 128, 60, 68, 132, 4, 256], [700]], ids=str)
def test_a_patch_sees_all_of_its_own_image(device, lengths, width, exact):
    projected, cos_sin = inputs(lengths, width, device)
    float64.assert_matches(
        lambda x: testing.image_attention(x, cos_sin, edges_of(lengths), exact),
        lambda x: definition(x, cos_sin, lengths),
        {"x": projected},
    )


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 72])
def test_more_work_than_one_wave_of_blocks(device, width):
    lengths = [4096, 1000, 2500]
    projected, cos_sin = inputs(lengths, width, device)
    float64.assert_matches(
        lambda x: testing.image_attention(x, cos_sin, edges_of(lengths), False),
        lambda x: definition(x, cos_sin, lengths),
        {"x": projected},
    )


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("width", [64, 72])
def test_exact_mode_repeats_bit_for_bit(device, width):
    projected, cos_sin = inputs([900], width, device)
    runs = []
    for x in (projected.clone().requires_grad_() for _ in range(2)):
        output = testing.image_attention(x, cos_sin, [0, 900], True)
        output.backward(output.detach())
        runs.append(torch.cat([output, x.grad], 1))
    assert torch.equal(*runs)
