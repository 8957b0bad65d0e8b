import pytest
import torch
from transformers.utils import logging

pytest.register_assert_rewrite("contract")
logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
