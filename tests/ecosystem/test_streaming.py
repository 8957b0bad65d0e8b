"""Streams from `datasets`, through Trainer, TRL and `hs.train`."""

import json
from itertools import product

import pytest
from datasets import load_dataset
from ecosystem.specimens import WORDS, arguments, encode, specimen
from transformers import (
    AutoModelForTokenClassification,
    DataCollatorForLanguageModeling,
    DataCollatorForTokenClassification,
    Trainer,
)
from trl import SFTConfig, SFTTrainer

import hf_state as hs
from hf_state.tasks import build_dataset, build_tokenizer, config_fields, load_task

TEXTS = [f"{first} {second} s" for first, second in product("cdef", "ghijkl")]
# Each of two workers reads two of the four files, and 6 steps take all 24 rows.
ONE_PASS = {"max_steps": 6, "per_device_train_batch_size": 4, "dataloader_num_workers": 2}


@pytest.fixture
def stream(tmp_path):
    for shard in range(4):
        lines = (json.dumps({"text": text}) + "\n" for text in TEXTS[shard::4])
        (tmp_path / f"{shard}.jsonl").write_text("".join(lines))
    return load_dataset("json", data_files=str(tmp_path / "*.jsonl"), streaming=True)


def watched(model):
    """A list that fills with the rows of ids that `model` reads."""
    seen = []
    embed = model.get_input_embeddings()
    embed.register_forward_pre_hook(lambda _, args: seen.extend(args[0].tolist()))
    return seen


def assert_each_text_once(seen):
    assert sorted(row[:2] for row in seen) == [encode(text)[0, :2].tolist() for text in TEXTS]


def test_trainer_reads_each_row_once(stream, tokenizer, tmp_path):
    seen = watched(model := specimen("mix"))
    rows = stream["train"].map(lambda row: tokenizer(row["text"]), remove_columns="text")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    options = {**ONE_PASS, "learning_rate": 0.01}
    Trainer(model, arguments(tmp_path, **options), collator, rows.shuffle(seed=0)).train()
    assert_each_text_once(seen)


def test_trl_reads_each_row_once(stream, tokenizer, tmp_path):
    seen = watched(model := specimen("hybrid"))
    args = arguments(tmp_path, SFTConfig, **ONE_PASS, bf16=False, pad_to_multiple_of=None)
    SFTTrainer(model, args, None, stream["train"], None, tokenizer).train()
    assert_each_text_once(seen)


def test_trl_packs_a_stream(stream, tokenizer, tmp_path):
    seen = watched(model := specimen("hybrid"))
    options = {**ONE_PASS, "per_device_train_batch_size": 2, "packing": True, "max_length": 8}
    args = arguments(tmp_path, SFTConfig, **options, bf16=False, pad_to_multiple_of=None)
    SFTTrainer(model, args, None, stream["train"], None, tokenizer).train()
    assert all(row[3::4] == [WORDS.index("</s>")] * 4 for row in seen)
    assert_each_text_once(row[i:] for row in seen for i in range(0, len(row), 4))


@pytest.mark.parametrize("steps", [[6], [2, 4]], ids=len)
def test_train_reads_each_row_once_across_its_stages(stream, tokenizer, tmp_path, steps):
    seen, stages = watched(model := specimen("mix")), [hs.Stage(steps=n) for n in steps]
    args = arguments(tmp_path, **ONE_PASS, learning_rate=0.01)
    hs.train(model, stream, args, stages=stages, tokenizer=tokenizer)
    assert_each_text_once(seen)


def test_a_tasks_dataset_streams_into_a_token_classifier(tmp_path):
    task = load_task("cups")
    tokenizer, rows = build_tokenizer(task.symbols), build_dataset(task, num_rows=24, length=12)
    config = hs.NFSMConfig(**config_fields(task), hidden_size=16, num_hidden_layers=1)
    seen = watched(model := AutoModelForTokenClassification.from_config(config))
    rows = rows.map(lambda row: tokenizer(" ".join(row["tokens"])), remove_columns="tokens")
    args, collator = arguments(tmp_path, **ONE_PASS), DataCollatorForTokenClassification(tokenizer)
    Trainer(model, args, collator, rows.to_iterable_dataset(num_shards=4)).train()
    assert sorted(seen) == sorted(rows["input_ids"])
