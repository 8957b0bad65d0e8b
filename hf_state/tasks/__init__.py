"""State-tracking tasks: target machines, labelled samples of them, and their tokenizers."""

from hf_state.automata.classifier import config_fields
from hf_state.tasks.catalog import load_task
from hf_state.tasks.encoding import build_dataset, build_tokenizer

__all__ = ["build_dataset", "build_tokenizer", "config_fields", "load_task"]
