"""lm-evaluation-harness, on tasks in local files."""

import json

import pytest
import torch
from ecosystem.specimens import TEXTS, encode, every_specimen, specimen
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

CHOICES = ["k l", "m", "r s q"]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": CHOICES, "doc_to_target": 0},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["g"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture
def answers(tmp_path):
    """What the harness got from a model, for each task and text."""

    def answers(lm, texts=TEXTS, tasks=tuple(TASKS)):
        data = tmp_path / "texts.jsonl"
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        shared = {**source, "test_split": "test", "doc_to_text": "text"}
        configs = [{"task": name, **shared, **TASKS[name]} for name in tasks]
        manager = TaskManager(include_defaults=False)
        report = simple_evaluate(lm, tasks=configs, task_manager=manager, bootstrap_iters=0)
        return {
            name: [s["filtered_resps"] for s in rows] for name, rows in report["samples"].items()
        }

    return answers


@pytest.fixture(autouse=True)
def _no_report_of_the_environment(monkeypatch):
    """It takes seconds, to list the installed packages."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


@torch.no_grad()
def log_likelihood(model, context, continuation):
    ids = encode(f"{context} {continuation}")
    each = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return each[-len(continuation.split()) :].sum().item()


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", every_specimen())
def test_scores_are_those_of_each_text_alone(answers, tmp_path, tokenizer, name, batch_size):
    model = specimen(name)
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    got = answers(HFLM(str(tmp_path / "model"), device="cpu", batch_size=batch_size))
    for text, chosen, rolled, written in zip(TEXTS, *map(got.get, TASKS), strict=True):
        expected = [log_likelihood(model, text, choice) for choice in CHOICES]
        assert [score for score, _ in chosen] == pytest.approx(expected, abs=1e-4)
        assert rolled == pytest.approx([log_likelihood(model, "<s>", text)], abs=1e-4)
        new = model.generate(encode(text), max_new_tokens=6, do_sample=False)
        reply = tokenizer.decode(new[0, len(text.split()) :], skip_special_tokens=True)
        assert written == [reply.split("g")[0]]
    assert len({written for (written,) in got["write"]}) > 1


@pytest.mark.parametrize(("name", "default"), [("hybrid", 2048), ("window", 32)])
def test_max_length_lifts_the_harness_own_limit(answers, tokenizer, name, default):
    """Its default is 2,048 tokens, or a backbone's position limit, which a window does not have."""
    model, text = specimen(name), " ".join(TEXTS * 2)
    assert HFLM(model, tokenizer=tokenizer).max_length == default
    got = answers(HFLM(model, tokenizer=tokenizer, max_length=10**6), [text], ["roll"])
    assert got["roll"][0] == pytest.approx([log_likelihood(model, "<s>", text)], abs=1e-3)
