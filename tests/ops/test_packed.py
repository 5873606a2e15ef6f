"""Products with weights that stay quantised, and of experts in FP8, against float64."""

import float64
import pytest
import torch
import torch.nn.functional as F
from inphase import _testing as testing

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = [
    ("fp8", (128, 128)),
    ("fp8", (8, 48)),
    ("int4", (1, 96)),
    ("int4", (1, 8)),
    ("fp4", (1, 32)),
    ("fp8-long-scales", (8, 32)),
    ("fp8-long-scales", (128, 128)),
]


def with_ties_away_from_zero(values):
    """Float32 values, rounded to bfloat16's 8 bits."""
    mantissas, exponents = values.double().frexp()
    return (
        (mantissas.sign() * (mantissas.abs() * 256 + 0.5).floor()).ldexp(exponents - 8).bfloat16()
    )


def random_matrix(encoding, block, rows, columns, device, plain_rows=0):
    """A packed matrix with every finite code, and its values. Plain "fp8" has bfloat16's scales."""
    has_long_scales, encoding = encoding.endswith("-long-scales"), encoding.split("-")[0]
    scales = torch.rand(-(-rows // block[0]), -(-columns // block[1])) + 0.01
    if encoding == "fp8":
        codes = torch.randint(256, (rows, columns), dtype=torch.uint8)
        codes[codes % 128 == 127] = 0
        values, scales = codes.view(torch.float8_e4m3fn).float(), scales / 64
        scales = scales if has_long_scales else scales.bfloat16().float()
    else:
        nibbles = torch.randint(16, (rows, columns))
        codes = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
        values = nibbles - 8.0 if encoding == "int4" else FP4_VALUES[nibbles]
        scales = (scales if encoding == "int4" else scales.log2().round().exp2()).bfloat16()
    values = values * torch.kron(scales.float(), torch.ones(block))[:rows, :columns]
    if encoding == "fp8":
        values = with_ties_away_from_zero(values)
    plain = torch.randn(plain_rows, columns).bfloat16()
    matrix = testing.PackedMatrix(encoding, codes, scales, block, plain.to(device))
    assert matrix.has_short_scales == (encoding == "fp8" and not has_long_scales)
    return matrix, torch.cat([values.bfloat16(), plain]).to(device)


def normal(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


@pytest.mark.parametrize(("encoding", "block"), FORMATS, ids=str)
def test_unpacking_gives_the_very_values(device, encoding, block):
    matrix, values = random_matrix(encoding, block, 139, 288, device, plain_rows=5)
    assert torch.equal(matrix.unpack(), values)


@pytest.mark.parametrize(
    ("least", "most", "are_short"),
    [(-100, 6, True), (-101, 6, False), (-100, 7, False)],
)
def test_every_fp8_code_with_every_scale_of_bfloat16(device, least, most, are_short):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes % 128 == 127] = 0
    mantissas = 1 + torch.arange(128) / 128
    scales = torch.cat([mantissas * 2.0**power for power in (least, -12, most)])[:, None]
    none = torch.empty(0, 256, device=device, dtype=torch.bfloat16)
    matrix = testing.PackedMatrix("fp8", codes.repeat(len(scales), 1), scales, (1, 256), none)
    assert matrix.has_short_scales == are_short
    values = with_ties_away_from_zero(codes.view(torch.float8_e4m3fn).float() * scales)
    assert torch.equal(matrix.unpack().cpu(), values)


@pytest.mark.parametrize(("encoding", "block"), FORMATS, ids=str)
@pytest.mark.parametrize(
    ("outputs", "inputs", "plain_rows"), [(8, 32, 0), (136, 4128, 24), (1064, 672, 0)]
)
def test_a_dense_product(device, encoding, block, outputs, inputs, plain_rows):
    matrix, values = random_matrix(encoding, block, outputs, inputs, device, plain_rows)
    for rows in (1, 11, 32, 57, 65, 200, 513):
        x, residual = normal(rows, inputs, device=device), normal(rows, len(values), device=device)
        expected = x.double() @ values.double().T
        assert float64.relative_error(matrix.project(x), expected) < 0.003
        assert float64.relative_error(matrix.project(x, residual), expected + residual) < 0.003


def routed(choices, experts, by_expert):
    """The sums over each row's choices, from [rows, experts, width]."""
    counts = F.one_hot(choices, experts + 1).sum(1)[:, :experts].double()
    return (by_expert * counts[:, :, None]).sum(1)


def uneven_choices(rows, experts, device):
    """Expert 0 gets many, expert 1 nothing, and `experts` stands for one on another rank."""
    choices = torch.randint(experts + 1, (rows, 3), device=device)
    choices[choices == 1] = 0
    choices[:, 0] = 0
    return choices


@pytest.mark.parametrize(("encoding", "block"), [*FORMATS[::2], ("int4", (1, 32))], ids=str)
@pytest.mark.parametrize(
    ("rows", "experts", "inputs", "outputs", "rank"),
    [
        (1, 70, 96, 40, 8),
        (150, 40, 1056, 136, 16),
        (30, 9, 192, 264, 72),
        (300, 3, 96, 24, 16),
        (1200, 70, 320, 200, 16),
        (110, 6, 576, 392, 8),
    ],
)
def test_experts_with_an_adapter(device, encoding, block, rows, experts, inputs, outputs, rank):
    matrix, values = random_matrix(encoding, block, experts * outputs, inputs, device)
    x, choices = normal(rows, inputs, device=device), uneven_choices(rows, experts, device)
    down, up = (
        normal(experts, rank, inputs, device=device),
        normal(experts, outputs, rank, device=device) / 4,
    )
    base = values.double().unflatten(0, (experts, outputs))
    for adapter in (None, (down.flatten(0, 1), up.flatten(0, 1))):
        weights = base + up.double() @ down.double() if adapter else base
        expected = routed(choices, experts, torch.einsum("ri,eoi->reo", x.double(), weights))
        ours = matrix.project_by_expert(x, choices, experts, adapter)
        assert float64.relative_error(ours, expected) < 0.004


def in_fp8(x, rows):
    """With the least power of two that brings each block of `rows` x 128 in range."""
    blocks = x.double().unflatten(1, (-1, 128)).unflatten(0, (-1, rows))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    return ((blocks / scales).to(torch.float8_e4m3fn).double() * scales).view(x.shape)


@pytest.mark.parametrize(
    ("rows", "experts", "inputs", "outputs"), [(1, 8, 128, 128), (301, 5, 640, 384)]
)
def test_experts_in_fp8(device, rows, experts, inputs, outputs):
    def uneven(height, width, block):
        sizes = 2.0 ** torch.randint(-2, 3, (height // block, width // 128))
        return (
            normal(height, width, device=device)
            * sizes.kron(torch.ones(block, 128)).to(device).bfloat16()
        )

    x, d_sums, weight = (
        uneven(rows, inputs, 1),
        uneven(rows, outputs, 1),
        uneven(experts * outputs, inputs, 128),
    )
    choices = uneven_choices(rows, experts, device)
    emulated = device == "cpu" or torch.cuda.get_device_capability()[0] != 9
    sums, d_x = testing.fp8_experts(x, choices, experts, weight, d_sums, emulated)
    matrices = in_fp8(weight, 128).unflatten(0, (experts, outputs))
    forward = torch.einsum("ri,eoi->reo", in_fp8(x, 1), matrices)
    backward = torch.einsum("ro,eoi->rei", in_fp8(d_sums, 1), matrices)
    assert float64.relative_error(sums, routed(choices, experts, forward)) < 0.003
    assert float64.relative_error(d_x, routed(choices, experts, backward)) < 0.003
