"""transformers' `pipeline`, from a folder and from an object."""

import logging

import pytest
import torch
from contract import CLOSE
from ecosystem.specimens import ONE_OF_EACH_KIND, TEXTS, encode, every_specimen, under_head
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    pipeline,
)

GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}


@pytest.fixture(params=["folder", "object"])
def build(request, tmp_path, tokenizer, caplog, monkeypatch):
    """A model, and a pipeline of it that logged no error."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)

    def build(task, auto, name, **options):
        model = under_head(auto, name, tmp_path / "lm", **options)
        model.save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        if request.param == "folder":
            run = pipeline(task, str(tmp_path / "model"), device="cpu")
        else:
            run = pipeline(task, model, tokenizer=tokenizer, device="cpu")
        assert [r.message[:80] for r in caplog.records if r.levelno >= logging.ERROR] == []
        return model, run

    return build


def continuation(model, text):
    return model.generate(encode(text), **GREEDY)[0, -5:].tolist()


@pytest.mark.parametrize("name", every_specimen())
def test_a_batch_padded_on_the_left_generates_as_each_text_alone(build, name):
    model, run = build("text-generation", AutoModelForCausalLM, name)
    results = run(TEXTS, batch_size=4, return_tensors=True, **GREEDY)
    generated = [result["generated_token_ids"][-5:] for (result,) in results]
    assert generated == [continuation(model, text) for text in TEXTS]
    assert len(set(map(tuple, generated))) > 1


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_chat(build, tokenizer, name):
    model, run = build("text-generation", AutoModelForCausalLM, name)
    results = run([[{"role": "user", "content": t}] for t in TEXTS[:2]], batch_size=2, **GREEDY)
    for text, (result,) in zip(TEXTS[:2], results, strict=True):
        ids, reply = continuation(model, f"<s> {text} </s> <s>"), result["generated_text"][-1]
        assert reply["role"] == "assistant"
        assert reply["content"].split() == tokenizer.decode(ids, skip_special_tokens=True).split()


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_token_classification(build, name):
    model, run = build("token-classification", AutoModelForTokenClassification, name, num_labels=3)
    for text, tags in zip(TEXTS, run(TEXTS, batch_size=4), strict=True):
        scores, labels = model(encode(text)).logits[0].softmax(-1).max(-1)
        assert [tag["entity"] for tag in tags] == [f"LABEL_{i}" for i in labels.tolist()]
        assert_close(torch.tensor([tag["score"] for tag in tags]), scores, **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_text_classification(build, name, side):
    model, run = build("text-classification", AutoModelForSequenceClassification, name)
    run.tokenizer.padding_side = side
    for text, result in zip(TEXTS, run(TEXTS, batch_size=4), strict=True):
        score, label = model(encode(text)).logits[0].softmax(-1).max(-1)
        assert result == {"label": f"LABEL_{label}", "score": pytest.approx(score.item(), abs=1e-4)}


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_feature_extraction(build, name):
    model, run = build("feature-extraction", AutoModel, name)
    for text, features in zip(TEXTS, run(TEXTS, batch_size=4, return_tensors=True), strict=True):
        expected = model(encode(text)).last_hidden_state
        assert_close(features[:, : expected.shape[1]], expected, **CLOSE)
