"""What a model does not hold itself, and a push needs: its tokenizer and how it was trained."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoTokenizer

from hf_state.tasks.encoding import build_tokenizer


@dataclass
class _Record:
    tokenizer: Any = None
    runs: list[dict[str, Any]] = field(default_factory=list)


_RECORDS: WeakKeyDictionary[Any, _Record] = WeakKeyDictionary()


def record(model: Any, *, tokenizer: Any = None, settings: dict[str, Any] | None = None) -> None:
    """Note a run of training, for as long as this object lives."""
    known = _RECORDS.setdefault(model, _Record())
    if tokenizer is not None:
        known.tokenizer = tokenizer
    if settings is not None:
        known.runs.append(settings)


def recorded_settings(model: Any) -> dict[str, Any]:
    runs = _RECORDS.get(model, _Record()).runs
    if len(runs) == 1:
        return runs[0]
    return {
        f"run {n} {name}": value for n, run in enumerate(runs, 1) for name, value in run.items()
    }


def own_tokenizer(model: Any, token: bool | str | None = None) -> Any:
    """The one it was trained with, that of its symbols, or one saved with it or with its base."""
    if (tokenizer := _RECORDS.get(model, _Record()).tokenizer) is not None:
        return tokenizer
    if symbols := getattr(model.config, "symbols", None):
        return build_tokenizer(symbols)
    for name in filter(
        None, (model.name_or_path, getattr(model.config, "base_name_or_path", None))
    ):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, token=token, trust_remote_code=False)
        except (OSError, ValueError):
            continue
        if tokenizer.vocab_size > len(tokenizer.all_special_ids):  # or the folder had none
            return tokenizer
    return None
