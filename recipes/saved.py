"""Opening a saved token classifier with its task, and claiming a file for a result."""

import os
import re
from pathlib import Path

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForTokenClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import has_file, logging

from hf_state.automata import Automaton
from hf_state.tasks import load_task


def load_classifier(
    folder: str, task: str | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None, Automaton]:
    """The model, its tokenizer if its config names no symbols, and `task` or the saved one."""
    config = _load_config(folder)
    target = _saved_task(folder, config) if task is None else load_task(task)
    if not any(name.endswith("ForTokenClassification") for name in config.architectures or ()):
        raise ValueError(f"{folder} holds no token classifier; `hf-state train nfsm` saves one.")
    logging.disable_progress_bar()
    try:
        model, report = AutoModelForTokenClassification.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise ValueError(f"{folder}: The weights are damaged ({error}); save them again.") from None
    # transformers would fill these with random numbers.
    if absent := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
        raise ValueError(f"{folder}: The weights do not fit config.json at {min(absent)}.")
    tokenizer = None
    if not getattr(config, "symbols", None) and has_file(folder, "tokenizer_config.json"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return model, tokenizer, target


def check_writable(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name, or pass --overwrite.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}; create it.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written; choose another place.")


def _load_config(folder: str) -> PreTrainedConfig:
    path = Path(folder)
    if path.is_dir() and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no model: it has no config.json.")
    # `runs/typo` is a mistyped folder if `runs` exists, and `owner/name` is otherwise a repo id.
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", folder) and not path.parent.exists()
    if not path.is_dir() and not on_hub:
        raise FileNotFoundError(f"There is no folder {folder}; give that of a saved model.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (StrictDataclassError, TypeError, ValueError) as error:
        raise ValueError(f"{folder}: config.json is unusable. {error}") from None
    except OSError as error:
        if not path.is_dir():
            raise FileNotFoundError(
                f"There is no folder {folder}, and no such model could be fetched from the Hub."
            ) from error
        raise


def _saved_task(folder: str, config: PreTrainedConfig) -> Automaton:
    if not (description := getattr(config, "task", None)):
        raise ValueError(f"{folder} remembers no task; pass --task NAME or --task FILE.")
    try:
        return Automaton.from_dict(description)
    except ValueError as error:
        raise ValueError(f"{folder}: The task in config.json is unusable. {error}") from None
