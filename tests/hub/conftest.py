"""Every test here has the stand-in Hub, and an empty folder to work in."""

import pytest
from backbones import backbone
from hub.pushing import WORDS
from transformers import (
    AutoModelForCausalLM,
)

from hf_state.tasks import build_tokenizer


@pytest.fixture(autouse=True)
def _elsewhere(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokenizer():
    return build_tokenizer(WORDS)


@pytest.fixture
def base(tokenizer):
    """A stock model and its tokenizer, on the Hub."""
    backbone().push_to_hub("me/base")
    tokenizer.push_to_hub("me/base")
    return AutoModelForCausalLM.from_pretrained("me/base")
