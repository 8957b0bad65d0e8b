"""The row walk, against the full tables that it avoids building."""

import pytest
import torch

from hf_state.kernels.row_walk import row_walk
from hf_state.kernels.table_scan import table_scan

from .cases import ragged

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu"])


def arguments(batch=2, length=5, width=3, sizes=(2, 3)):
    """Small whole numbers, whose logits are exact in any order of summation and often tie."""
    torch.manual_seed(0)
    rows = sum(size * size for size in sizes)
    return {
        "x": torch.randint(-2, 3, (batch, length, width)).float(),
        "weight": torch.randint(-2, 3, (rows, width)).float(),
        "bias": torch.randint(-2, 3, (rows,)).float(),
        "sizes": sizes,
        "start": torch.stack([torch.randint(size, (batch,)) for size in sizes], dim=1),
    }


def through_tables(x, weight, bias, sizes, start, mask=None, reset=None):
    states = []
    for h, logits in enumerate((x @ weight.T + bias).split([k * k for k in sizes], dim=-1)):
        tables = logits.unflatten(-1, (sizes[h], sizes[h])).argmax(-1)
        if mask is not None:
            tables = torch.where(reset[..., None], tables[..., :1], tables)
            tables = torch.where(mask[..., None], tables, torch.arange(sizes[h]))
        states.append(table_scan(tables[:, :, None], start[:, h, None], backend="reference"))
    return torch.cat(states, dim=2)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 64, (8, 8)), (3, 300, 37, (2, 7, 33, 1, 12)), (2, 20, 3, (256,))]
)
def test_equals_a_scan_of_the_tables(backend, shape, padded):
    given = arguments(*shape) | (ragged(*shape[:2]) if padded else {})
    actual = row_walk(**given, backend=backend)
    torch.testing.assert_close(actual, through_tables(**given))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_fall_as_in_argmax(backend, value):
    given = arguments(length=40, sizes=(2, 5, 11))
    given["bias"][torch.rand(len(given["bias"])) < 0.6] = value
    assert row_walk(**given, backend=backend).equal(through_tables(**given))


def test_no_steps(backend):
    assert row_walk(**arguments(length=0), backend=backend).shape == (2, 0, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 5, 3).double()}, "`x` must be torch.float32"),
        ({"x": torch.zeros(2, 5, 4)}, "`weight` must be"),
        ({"bias": torch.zeros(12)}, "`bias` must be"),
        ({"sizes": (-2, 3)}, "`sizes` must"),
        ({"start": torch.full((2, 2), 2)}, "`start` holds 2, but states run from 0 to 1"),
        ({"start": torch.full((2, 2), -1)}, "`start` holds -1"),
        ({"mask": torch.ones(2, 4).bool()}, "`mask` must be"),
        ({"reset": torch.ones(2, 5)}, "`reset` must be torch.bool"),
    ],
)
def test_bad_arguments_are_refused(backend, change, message):
    with pytest.raises(ValueError, match=message):
        row_walk(**arguments() | change, backend=backend)
