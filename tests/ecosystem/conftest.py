import pytest
from ecosystem.specimens import word_tokenizer


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """TRL's trainers and the loaders of datasets and evaluate would report their use to the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def tokenizer():
    return word_tokenizer()
