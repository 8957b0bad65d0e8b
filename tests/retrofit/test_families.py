"""Every causal family of transformers works or is refused, as docs/families.md says."""

import pytest
from manual import ROOT
from retrofit.families import FAMILIES, outcome


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_is_true(family):
    rows = (ROOT / "docs/families.md").read_text("utf-8").splitlines()
    (row,) = (row for row in rows if row.startswith("|") and f"`{family}`" in row)
    assert row.startswith(f"| {outcome(family)} |")
