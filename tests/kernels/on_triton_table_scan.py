"""The Triton table scan against the reference. `test_triton.py` runs this file."""

import pytest
import torch

from hf_state.kernels import table_scan_triton

from .cases import DEVICE, check_scan


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1, 1, 2), torch.uint8),
        ((2, 64, 3, 7), torch.int64),
        ((1, 130, 1, 256), torch.uint8),
    ],
)
def test_equals_the_reference(shape, dtype):
    check_scan("triton", shape, dtype, DEVICE)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 65, 5, 6), torch.uint8),
        ((2, 16, 2, 200), torch.uint8),
        ((1, 9, 1, 600), torch.int16),
        ((9, 5, 61, 2), torch.int32),
    ],
)
def test_short_chunks_are_merged_over_several_levels(monkeypatch, shape, dtype):
    monkeypatch.setattr(table_scan_triton, "CHUNK", 4)
    check_scan("triton", shape, dtype, DEVICE)
