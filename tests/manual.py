"""The code blocks of the README and docs/, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def run_block(page, containing):
    """Run the one block of `page` that holds `containing`, and return its variables."""
    (code,) = (block for block in python_blocks(page) if containing in block)
    variables = {"__name__": "manual"}
    exec(compile(code, page, "exec"), variables)
    return variables
