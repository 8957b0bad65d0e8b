import os

# Before the libraries read it. No test reaches a real Hub: `hub` goes online to a stand-in.
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch
from stand_in_hub import serving
from transformers.utils import logging

pytest.register_assert_rewrite("contract")
logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """The Hub's client talks to this stand-in, where it is logged in as `me`."""
    with serving(monkeypatch, tmp_path_factory.mktemp("hub-cache")) as server:
        yield server
