"""A linear layer's products in FP8, MXFP8 and INT4, against rounding written out in float64."""

import float64
import pytest
import torch
import torch.nn.functional as F
from inphase import _testing as testing
from inphase._engine import Tuning


def to_e4m3(x):
    """Three bits of mantissa, ties to even, and subnormals below 2^-6."""
    step = 2.0 ** (torch.frexp(x).exponent.clamp(min=-5) - 4)
    return (x / step).round() * step


def round_blocks(x, rows, columns):
    """A block's scale is the least power of two that brings it within 448."""
    padded = F.pad(x.double().cpu(), (0, -x.size(1) % columns, 0, -x.size(0) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    peaks = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30)
    scales = 2.0 ** torch.log2(peaks / 448).ceil()
    rounded = (to_e4m3(blocks / scales) * scales).flatten(2).flatten(0, 1)
    return rounded[: x.size(0), : x.size(1)].to(x.device)


def make_inputs(rows, inputs, outputs, device):
    """With magnitudes that vary along both dimensions, so that the blocks matter."""

    def uneven(*shape):
        spread = torch.randn(shape[0], 1).exp() * torch.randn(shape[1]).exp()
        return (torch.randn(shape) * spread).bfloat16().to(device)

    x, weight = uneven(rows, inputs), uneven(outputs, inputs)
    x[0] = x[0].clamp(-7, 7)
    x[0, 0] = 7  # exactly 448 times a power of two
    return x, weight, uneven(rows, outputs), uneven(rows, outputs)


@pytest.mark.parametrize("shape", [(1, 128, 256), (259, 328, 136), (512, 640, 384)], ids=str)
@pytest.mark.parametrize("method", ["fp8", "fp8 emulated", "mxfp8 emulated"])
def test_each_product_rounds_its_factors_along_its_own_sum(device, method, shape):
    emulated = "emulated" in method
    if not emulated and (device == "cpu" or torch.cuda.get_device_capability()[0] != 9):
        pytest.skip("needs Hopper's FP8 tensor cores")
    x, weight, residual, d_out = make_inputs(*shape, device)
    run, depth = (32, 1) if "mx" in method else (128, 128)
    tuning = Tuning(quantization=method.split()[0])
    out, d_x, grad = testing.quantised_gemms(x, weight, residual, d_out, tuning, emulated)

    expected = {
        "out": round_blocks(x, 1, run) @ round_blocks(weight, depth, run).T + residual,
        "d_x": round_blocks(d_out, 1, run) @ round_blocks(weight, run, depth),
        "grad": round_blocks(d_out, run, 1).T @ round_blocks(x, run, 1),
    }
    assert float64.relative_error(out, expected["out"]) < 0.003
    assert float64.relative_error(d_x, expected["d_x"]) < 0.003
    # Hopper adds up each run of FP8 products in about 14 bits.
    assert float64.relative_error(grad, expected["grad"]) < (1e-5 if emulated else 5e-4)
    assert float64.relative_error(d_x, d_out.double() @ weight.double()) > 0.01


def test_the_grouped_projection_in_mxfp8_rounds_each_group_as_a_linear_does(device):
    groups = [make_inputs(70, 96, 64, device) for _ in range(3)]
    x, weight, _, d_out = (torch.stack(parts, 1) for parts in zip(*groups, strict=True))
    weight = weight.transpose(0, 1).contiguous()
    out, d_x, grad = testing.grouped_gemms(x, weight, d_out, Tuning(quantization="mxfp8"))
    assert out.is_contiguous()
    for index, (x, weight, _, d_out) in enumerate(groups):
        expected = round_blocks(x, 1, 32) @ round_blocks(weight, 1, 32).T
        assert float64.relative_error(out[:, index], expected) < 0.003
        expected = round_blocks(d_out, 1, 32) @ round_blocks(weight, 32, 1)
        assert float64.relative_error(d_x[:, index], expected) < 0.003
        expected = round_blocks(d_out, 32, 1).T @ round_blocks(x, 32, 1)
        assert float64.relative_error(grad[index], expected) < 1e-5


def test_int4_rounds_the_weight_and_passes_the_gradient_straight_through(device):
    x, weight, residual, d_out = make_inputs(50, 96, 40, device)
    groups = weight.double().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16().double()
    rounded = ((groups / scales).round().clamp(-7, 7) * scales).flatten(1).bfloat16().double()

    tuning = Tuning(quantization="int4", int4_group_size=32)
    out, d_x, grad = testing.quantised_gemms(x, weight, residual, d_out, tuning, True)
    assert float64.relative_error(out, x.double() @ rounded.T + residual) < 0.003
    assert float64.relative_error(d_x, d_out.double() @ rounded) < 0.003
    assert float64.relative_error(grad, d_out.double().T @ x.double()) < 1e-5
