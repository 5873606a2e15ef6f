"""Scattered sums of rows against float64. The values are integers, so every sum is exact."""

import pytest
import torch
from inphase import _testing as testing


@pytest.mark.parametrize(
    ("of_sums", "of_rows"),
    [(torch.float32, torch.float32), (torch.float32, torch.bfloat16), (torch.bfloat16,) * 2],
    ids=str,
)
@pytest.mark.parametrize(
    ("first", "width", "stride"),
    [(0, 1032, 1032), (8, 2048, 2064), (0, 131, 136), (0, 64, 68), (3, 64, 72)],
)
def test_rows_are_added_to_their_targets_and_nowhere_else(
    device, of_sums, of_rows, first, width, stride
):
    table = torch.randint(-8, 9, (40, stride), device=device).to(of_sums)
    rows = torch.randint(-8, 9, (100, width), device=device).to(of_rows)
    targets = torch.randint(-1, 30, (100,), device=device)
    expected, real = table.double(), targets >= 0
    expected[:, first : first + width].index_add_(0, targets[real], rows[real].double())
    testing.add_rows(table[:, first : first + width], targets, rows)
    assert torch.equal(table.double(), expected)
