"""Text to train a language model on, from a file or from `datasets`, and its tokens."""

import glob
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

END_OF_TEXT = "<|endoftext|>"
MIN_VOCAB_SIZE = 257  # every byte, and END_OF_TEXT

_TABLES: dict[str, dict[str, Any]] = {
    ".jsonl": {"path": "json"},
    ".json": {"path": "json"},
    ".csv": {
        "path": "csv",
        "converters": dict.fromkeys(("text", "prompt", "completion"), str),
        "na_filter": False,  # "NA" and "null" are words too
    },
    ".parquet": {"path": "parquet"},
}
_HUB_NAME = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(?::(?P<name>.+))?")
_CHARACTERS_AT_ONCE = 100_000  # a tokenizer needs hundreds of bytes for each that it holds


def read_text(source: str, *, split: str, separator: str, max_characters: int) -> str:
    """The first `max_characters` of a text file, or of the `text` column of a table or dataset.

    A dataset is a folder or a Hub name, with its subset after a colon. It is streamed, so only
    what is used is fetched. `separator` follows each row.
    """
    if _is_plain(source):
        try:
            with Path(source).open(encoding="utf-8-sig") as file:
                text = file.read(max_characters)
        except UnicodeDecodeError:
            raise ValueError(f"{source} is not UTF-8 text; save it as UTF-8.") from None
    else:
        joined = io.StringIO()
        for row in _rows(source, split, [("text",)]):
            joined.write(row["text"] + separator)
            if joined.tell() >= max_characters:
                break
        text = joined.getvalue()[:max_characters]
    if not text.strip():
        raise ValueError(f"{source} holds no text.")
    return text


def read_rows(source: str, *, split: str, max_characters: int) -> list[dict[str, str]]:
    """Rows of `text`, or of `prompt` and `completion`, from any source that `read_text` takes.

    A text file, or a very long `text`, gives several rows of whole lines.
    """
    found: Iterable[dict[str, str]]
    if _is_plain(source):
        whole = read_text(source, split=split, separator="", max_characters=max_characters)
        found = [{"text": whole}]
    else:
        found = _rows(source, split, [("prompt", "completion"), ("text",)])
    rows: list[dict[str, str]] = []
    for row in found:
        rows += [{"text": piece} for piece in _pieces(row["text"])] if "text" in row else [row]
        if (max_characters := max_characters - sum(map(len, row.values()))) <= 0:
            break
    if not rows:
        raise ValueError(f"{source} holds no text.")
    return rows


def train_tokenizer(text: str, vocab_size: int) -> "PreTrainedTokenizerBase":
    """Byte-level BPE, which encodes any text. A short text may give fewer tokens than asked."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    if vocab_size < MIN_VOCAB_SIZE:
        raise ValueError(f"vocab_size must be at least {MIN_VOCAB_SIZE}, not {vocab_size}.")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        (row for piece in _pieces(text) for row in piece.split(END_OF_TEXT)),
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        model_input_names=["input_ids", "attention_mask"],
    )


def encode(text: str, tokenizer: "PreTrainedTokenizerBase") -> torch.Tensor:
    """All the token ids, in one row."""
    pieces = (tokenizer.encode(p, add_special_tokens=False, verbose=False) for p in _pieces(text))
    return torch.cat([torch.tensor(ids, dtype=torch.long) for ids in pieces])


def _pieces(text: str) -> Iterator[str]:
    """Cut between lines."""
    return map("".join, iter(partial(io.StringIO(text).readlines, _CHARACTERS_AT_ONCE), []))


def _is_plain(source: str) -> bool:
    return Path(source).is_file() and Path(source).suffix.lower() not in _TABLES


def _rows(source: str, split: str, forms: list[tuple[str, ...]]) -> Iterator[dict[str, str]]:
    """Each row in the first of `forms` whose last column it fills. Blank rows are left out."""
    from datasets import load_dataset

    path = Path(source)
    if path.is_file():
        options = {"data_files": {split: glob.escape(source)}, **_TABLES[path.suffix.lower()]}
    elif path.is_dir():
        options = {"path": source}
    # A mistyped file shows by its suffix, or by a folder that exists.
    elif (named := _HUB_NAME.fullmatch(source)) and not (
        path.suffix.lower() in (".txt", *_TABLES) or path.parent.exists()
    ):
        options = named.groupdict()
    else:
        raise FileNotFoundError(
            f"There is no file or folder {source}; a dataset on the Hub is OWNER/NAME[:SUBSET]."
        )
    try:
        for row in load_dataset(**options, split=split, streaming=True):
            if not (present := [form for form in forms if all(name in row for name in form)]):
                wanted = ", or ".join("`" + "` and `".join(form) + "`" for form in forms[::-1])
                raise ValueError(f"A column must be named {wanted}; there are {', '.join(row)}.")
            for name in (name for form in present for name in form):
                if not isinstance(row[name], str | None):
                    raise ValueError(f"`{name}` must hold strings, not {type(row[name]).__name__}.")
            if filled := [form for form in present if (row[form[-1]] or "").strip()]:
                yield {name: row[name] or "" for name in filled[0]}
    except StopIteration:  # how `datasets` meets a file of JSON Lines that has none
        return
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {source}. {error}") from error
