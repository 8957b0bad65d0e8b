"""`hf-state train lm-*`: a small causal language model of any architecture, from any text."""

import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.utils import logging

from hf_state.recipes.architecture import build_config, require_positive
from hf_state.recipes.output import check_output_dir, public_name, saving, write_card
from hf_state.tasks.text import END_OF_TEXT, encode, read_text, train_tokenizer

HELD_OUT_SHARE = 0.05
STATE_CONTEXT = 4096
_SUMMARY = """\
Trained {parameters:,} parameters on {training_tokens:,} tokens.
Held-out perplexity: {perplexity:.1f}
Training speed: {tokens_per_second:,.0f} tokens a second, {tokens_per_cpu_second:,.0f} a CPU-second
State after {state_context:,} tokens: {state_bytes:,} bytes a row"""


def train_language_model(
    *,
    text: str,
    output_dir: Path,
    model: dict[str, Any],
    eval_text: str | None = None,
    eval_split: str = "test",
    max_characters: int = 20_000_000,
    tokenizer: str | None = None,
    vocab_size: int = 2048,
    length: int = 128,
    batch_size: int = 8,
    max_steps: int = 1000,
    learning_rate: float = 4e-3,
    seed: int = 0,
    overwrite: bool = False,
) -> int:
    """Train a causal language model from scratch, and save it with its tokenizer and a card.

    Args:
        text: A text file; a .jsonl, .csv or .parquet file with a `text` column; or a dataset with
            one, as a folder or as OWNER/NAME[:SUBSET], of which the `train` split is read.
        output_dir: The folder to save in.
        model: Fields of its config, with the `model_type`. `--model.hidden_size 256` sets one.
        eval_text: What to measure perplexity on. By default the last 5%% of `text` is held out.
        eval_split: The split to read if `eval_text` is a dataset.
        max_characters: Read no more than this of each text.
        tokenizer: A saved tokenizer's folder or repo id. By default one is trained on the text.
        vocab_size: Of the tokenizer that is trained.
        length: Tokens in a row, in training and for perplexity.
        batch_size: Rows in a step, on each device.
        max_steps: Steps of training.
        learning_rate: The peak, between a warm-up and a linear decay.
        seed: Of the weights and the order of the rows.
        overwrite: Replace a model that `output_dir` already holds.
    """
    require_positive(
        max_characters=max_characters,
        batch_size=batch_size,
        max_steps=max_steps,
        learning_rate=learning_rate,
    )
    if length < 2:
        raise ValueError(f"length must be at least 2, not {length}.")
    build_config(model, **_token_fields(None))
    check_output_dir(output_dir, overwrite)
    set_seed(seed)
    given = None if tokenizer is None else _load_tokenizer(tokenizer)
    separator = END_OF_TEXT if given is None else given.eos_token or "\n"

    def read(source: str, split: str) -> str:
        whole = read_text(source, split=split, separator=separator, max_characters=max_characters)
        if len(whole) == max_characters:
            print(f"Reading the first {max_characters:,} characters of {source}.", file=sys.stderr)
        return whole

    training = read(text, "train")
    if eval_text is None:
        cut = int(len(training) * (1 - HELD_OUT_SHARE))
        training, held_out = training[:cut], training[cut:]
    else:
        held_out = read(eval_text, eval_split)
        if held_out == training:
            raise ValueError("--eval_text holds the training text; give another, or leave it out.")
    encoder = train_tokenizer(training, vocab_size) if given is None else given
    rows: dict[str, Any] = {
        "train_dataset": _Windows("training", encode(training, encoder), length, stride=1),
        "eval_dataset": _Windows("held-out", encode(held_out, encoder), length, stride=length),
    }

    network = AutoModelForCausalLM.from_config(build_config(model, **_token_fields(encoder)))
    clock = _Clock()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            max_steps=max_steps,
            per_device_train_batch_size=batch_size,
            per_device_eval_batch_size=batch_size,
            learning_rate=learning_rate,
            warmup_steps=max_steps // 20,
            weight_decay=0.1,
            adam_beta2=0.98,
            seed=seed,
            include_num_input_tokens_seen=True,
            dataloader_pin_memory=torch.cuda.is_available(),
            logging_steps=max(1, max_steps // 10),
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(network, arguments, callbacks=[clock], **rows)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    if not loss < math.log(sys.float_info.max):
        raise ValueError(f"Training diverged; try a learning_rate below {learning_rate}.")
    results = {
        "parameters": network.num_parameters(),
        "training_tokens": trainer.state.num_input_tokens_seen,
        "perplexity": math.exp(loss),
        **clock.rates(),
        "state_context": STATE_CONTEXT,
        "state_bytes": state_bytes(network, STATE_CONTEXT),
    }
    if not trainer.is_world_process_zero():
        return 0
    print(_SUMMARY.format(**results))
    settings = {
        "text": public_name(text),
        "eval_text": public_name(eval_text) if eval_text else f"its last {HELD_OUT_SHARE:.0%}",
        "length": length,
        "batch_size": batch_size,
        "max_steps": max_steps,
        "learning_rate": learning_rate,
        "seed": seed,
        "device": network.device.type,
        "threads": torch.get_num_threads(),
    }
    # Trainer turns the cache off, and generation needs it.
    network.config.use_cache = True
    logging.disable_progress_bar()
    with saving(output_dir, overwrite) as folder:
        network.save_pretrained(folder)
        encoder.save_pretrained(folder)
        (folder / "results.json").write_text(json.dumps(results | settings, indent=2) + "\n")
        metadata = {"pipeline_tag": "text-generation", "tags": ["hf_state"]}
        write_card(
            folder, "language_model", metadata, config=network.config, settings=settings, **results
        )
    print(f"Saved in {output_dir}.")
    return 0


@torch.no_grad()
def state_bytes(model: PreTrainedModel, context: int) -> int:
    """The size of the cache after one row of `context` tokens."""
    ids = torch.zeros(1, context, dtype=torch.long, device=model.device)
    cache = model(ids, use_cache=True, logits_to_keep=1).cache
    return sum(part.nbytes for slot in cache.layers for part in slot.state.values())


def _load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is no folder or Hub repo with a tokenizer to load.") from error


def _token_fields(tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
    """Without a tokenizer, stand-ins that let a config be checked before the text is read."""
    ids = {name: getattr(tokenizer, name, None) for name in ("eos_token_id", "pad_token_id")}
    return {"vocab_size": 1 if tokenizer is None else len(tokenizer), **ids}


class _Windows(Dataset):
    def __init__(self, purpose: str, tokens: Tensor, length: int, *, stride: int) -> None:
        if len(tokens) < length:
            raise ValueError(
                f"The {purpose} text has {len(tokens)} tokens, fewer than one row of {length}; "
                "give more text, or lower --length."
            )
        self._rows = tokens.unfold(0, length, stride)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"input_ids": self._rows[index], "labels": self._rows[index]}


class _Clock(TrainerCallback):
    """Times training, less the first step if there are more, since that one compiles kernels."""

    def __init__(self) -> None:
        self._marks: list[tuple[float, float, float]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        mark = state.num_input_tokens_seen, time.perf_counter(), time.process_time()
        self._marks[2:] = [mark]

    on_train_begin = on_step_end

    def rates(self) -> dict[str, float]:
        tokens, seconds, cpu = (end - start for start, end in zip(*self._marks[-2:], strict=True))
        return {"tokens_per_second": tokens / seconds, "tokens_per_cpu_second": tokens / cpu}
