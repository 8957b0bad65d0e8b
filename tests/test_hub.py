"""Pushing and loading again, with the real client and a stand-in Hub on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backbones import backbone
from contract import VOCAB, randomised, tokens
from peft import AutoPeftModelForCausalLM, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    AutoTokenizer,
    TrainingArguments,
)

import hf_state as hs
from hf_state.recipes.cli import main
from hf_state.tasks import build_tokenizer, load_task

WORDS = [*(f"w{i}" for i in range(VOCAB - 2)), "The"]
MIX = hs.Mix(hs.NFSM(num_heads=2, num_states=3), layers=[1])
LOADABLE = {"config.json", "modeling_hf_state.py", "tokenizer.json", "README.md"}
MARKUP = "<img src=x>```\n# [a](b)\n<!-- hf_state: end of the model section. -->"


pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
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


def retrofitted(base):
    model = hs.retrofit(base, MIX, window=8)
    randomised(model.grafts)
    return model


def adapted(model, name="default"):
    model = get_peft_model(model, hs.lora_config(model, r=2), adapter_name=name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def assert_loads(repo, model, loader=AutoModelForCausalLM, **options):
    ids = tokens()
    expected = model.eval()(ids).logits
    torch.testing.assert_close(loader.from_pretrained(repo, **options)(ids).logits, expected)


def use(hub, repo):
    """Run the code on the repository's card."""
    variables = {"folder": repo}
    for block in re.findall(r"^```python\n(.*?)^```", hub.card(repo).text, re.M | re.S):
        exec(block, variables)
    return variables


def assert_nothing_local(hub, repo, tmp_path):
    assert not [name for name, data in hub.files(repo).items() if bytes(tmp_path) in data]


def test_a_native_model_comes_back_with_its_tokenizer_and_card(hub, tokenizer, capsys):
    model = backbone("hf_state")
    commit = model.push_to_hub("native", tokenizer=tokenizer, results={"loss": 1.25}, tags="toy")
    assert commit.repo_url.repo_id == "me/native"
    assert hub.files("me/native").keys() >= LOADABLE
    assert_loads("me/native", model)
    assert AutoTokenizer.from_pretrained("me/native").get_vocab() == tokenizer.get_vocab()
    card = hub.card("me/native")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["hf_state", "toy"],
    }
    assert re.findall(r"^## (.*)", card.text, re.M) == [
        *("Architecture", "Training", "Results", "Certificate", "Limits", "Use")
    ]
    assert re.search(r"^loss: +1.25$", card.text, re.M)
    assert "'type': 'delta_product'" in card.text


def test_a_trained_retrofit_needs_no_arguments(hub, base, tokenizer, tmp_path):
    args = TrainingArguments("run", save_strategy="no", use_cpu=True, disable_tqdm=True)
    rows = [{"text": " ".join(WORDS[3:12])}]
    model = hs.train(retrofitted(base), rows, args, stages=[hs.Stage(steps=3, lora_rank=2)])
    model.push_to_hub("me/state")
    assert hub.files("me/state").keys() >= LOADABLE
    card = hub.card("me/state")
    assert card.data.base_model == "me/base"
    for said in ("'steps': 3", "'lora_rank': 2", "at most 8 tokens", "licence"):
        assert said in card.text
    del hub.repos["me/base"]
    assert_loads("me/state", model)


def test_it_loads_through_the_shim_in_a_fresh_process(hub, base):
    (model := retrofitted(base)).push_to_hub("me/state")
    script = """
import json, torch
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("me/state", trust_remote_code=True)
print(json.dumps(model(torch.tensor([[3, 4, 5]])).logits.tolist()))
"""
    env = os.environ | {"HF_MODULES_CACHE": str(Path("modules").resolve())}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, timeout=600)
    expected = model.eval()(torch.tensor([[3, 4, 5]])).logits
    torch.testing.assert_close(torch.tensor(json.loads(output)), expected)


def test_grafts_alone_need_a_base_on_the_hub(hub, base):
    (model := retrofitted(base)).push_to_hub("me/grafts", grafts_only=True)
    assert "model.safetensors" not in hub.files("me/grafts")
    assert_loads("me/grafts", model)
    base.save_pretrained("local")
    local = retrofitted(AutoModelForCausalLM.from_pretrained("local"))
    with pytest.raises(ValueError, match="push without grafts_only"):
        local.push_to_hub("me/grafts", grafts_only=True)
    with pytest.raises(ValueError, match="push without grafts_only"):
        model.push_to_hub("me/base", grafts_only=True)


def test_a_folder_of_grafts_on_a_local_base_goes_up_whole(hub, base, tmp_path):
    base.save_pretrained("local")
    model = retrofitted(AutoModelForCausalLM.from_pretrained("local"))
    model.save_pretrained("grafts", grafts_only=True)
    hs.push_to_hub("grafts", "me/whole")
    shutil.rmtree("local")
    assert_loads("me/whole", model)
    assert_nothing_local(hub, "me/whole", tmp_path)


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, AutoPeftModelForCausalLM])
@pytest.mark.parametrize("home", ["hub", "same repository", "folder", "folder of grafts"])
def test_an_adapter_loads_wherever_its_base_was(hub, base, home, loader, tmp_path):
    model = retrofitted(base)
    if home.startswith("folder"):
        model.save_pretrained("saved", grafts_only="grafts" in home)
    else:
        model.push_to_hub("me/state" if home == "hub" else "me/adapter")
    hs.push_to_hub(model := adapted(model, "mine"), "me/adapter")
    shutil.rmtree("saved", ignore_errors=True)
    assert_loads("me/adapter", model, loader)
    assert "tokenizer.json" in hub.files("me/adapter")
    assert ("config.json" in hub.files("me/adapter")) == (home != "hub")
    assert hub.card("me/adapter").data.base_model == {"hub": "me/state"}.get(home, "me/base")
    assert_nothing_local(hub, "me/adapter", tmp_path)


def test_an_adapter_goes_up_by_either_librarys_method(hub, base):
    retrofitted(base).push_to_hub("me/state")
    model = adapted(AutoModelForCausalLM.from_pretrained("me/state"))
    model.push_to_hub("me/by-peft")
    assert_loads("me/by-peft", model)
    AutoModelForCausalLM.from_pretrained("me/by-peft").push_to_hub("me/by-us")
    assert_loads("me/by-us", model)
    assert hub.card("me/by-us").data.base_model_relation == "adapter"


def test_an_adapter_with_no_base_is_refused():
    with pytest.raises(ValueError, match="never saved"):
        hs.push_to_hub(adapted(backbone("hf_state")), "me/adapter")


@pytest.mark.parametrize("repo", ["me/lens", "me/state"])
def test_a_lens_goes_up_alone_or_beside_its_model(hub, base, tokenizer, repo):
    (model := retrofitted(base).eval()).push_to_hub("me/state")
    frame = hs.LexFrame.fit(model, tokenizer, tokens(4, 8))
    frame.push_to_hub(repo)
    loaded = use(hub, repo)["frame"]
    torch.testing.assert_close(loaded.read("w3 w4", 1, order=0), frame.read("w3 w4", 1, order=0))
    assert_loads("me/state", model)
    card = hub.card(repo)
    assert card.data.base_model == ("me/state" if repo == "me/lens" else "me/base")
    assert re.search(r"^tokens: +32$", card.text, re.M)
    assert ("# A retrofitted model" in card.text) == (repo == "me/state")


def test_a_new_model_replaces_the_old_and_spares_what_its_owner_added(hub, base):
    model = retrofitted(base)
    model.push_to_hub("me/state", max_shard_size="4kB", results={"old": 1})
    hs.push_to_hub(adapted(AutoModelForCausalLM.from_pretrained("me/state")), "me/state")
    card = hub.card("me/state")
    card.data.license, card.text = "mit", f"Before.\n\n{card.text}\nAfter.\n"
    hub.add("me/state", {"README.md": str(card).encode(), "notes.txt": b"mine"})

    with pytest.warns(UserWarning, match="No tokenizer"):
        (model := backbone("hf_state")).push_to_hub("me/state")
    assert_loads("me/state", model)
    assert not [name for name in hub.files("me/state") if re.search("adapter|-of-|index", name)]
    assert {"notes.txt", "tokenizer.json"} <= hub.files("me/state").keys()
    card = hub.card("me/state")
    assert (card.data.license, card.data.base_model) == ("mit", None)
    assert re.findall(r"^(?:# .*|Before|After|old)", card.text, re.M) == [
        *("Before", "# A model with a lasting state", "After")
    ]


@pytest.mark.parametrize(
    ("options", "revision"), [({"revision": "dev"}, "dev"), ({"create_pr": True}, "refs/pr/1")]
)
def test_a_branch_or_a_pull_request_leaves_main_alone(hub, tokenizer, options, revision):
    model = backbone("hf_state")
    model.push_to_hub("me/native", tokenizer=tokenizer, private=True, **options)
    assert hub.repos["me/native"].private
    assert hub.files("me/native").keys() == {".gitattributes"}
    assert_loads("me/native", model, revision=revision)


def test_save_pretrained_pushes_the_same_way(hub, base):
    (model := retrofitted(base)).save_pretrained("state", push_to_hub=True)
    assert hub.files("me/state").keys() >= LOADABLE
    assert hub.card("me/state").data.base_model == "me/base"
    assert_loads("me/state", model)
    assert_loads("state", model)


def test_users_text_stays_in_code_blocks(hub):
    task = hs.Automaton.from_dict(
        {"start": "a", "transitions": {"a": {"<b>": "```"}, "```": {"<b>": "a"}}}
    )
    model = randomised(hs.compile_automaton(task))
    for _ in range(2):
        model.push_to_hub("me/odd", results={MARKUP: MARKUP, "```": [{MARKUP: MARKUP}]})
    parts = re.split(r"^ *```.*$", hub.card("me/odd").text, flags=re.M)
    assert "<img" in "".join(parts[1::2])
    assert not re.search(r"<img|<b>|\[a\]", "".join(parts[::2]))
    assert hub.card("me/odd").text.count("## Limits") == 1


def test_the_command_pushes_its_run_and_nothing_else(hub, capsys, tmp_path):
    Path("out").mkdir()
    Path("out/private.txt").write_text("mine")
    assert main(["train", "nfsm", "--output_dir", "out", "--push_to_hub", "me/cups"]) == 0
    assert f"Pushed to {hub.url}/me/cups." in capsys.readouterr().out
    assert hub.files("me/cups").keys() == {
        *(".gitattributes", "model.safetensors", "tokenizer_config.json", *LOADABLE)
    }
    assert "Certified: right at every length" in hub.card("me/cups").text
    assert hs.certify(use(hub, "me/cups")["model"], load_task("cups"))
    assert main(["certify", "me/cups"]) == 0

    # The recipe's card is kept for as long as the weights are those that it describes.
    for source in ("out", "me/cups"):
        model = AutoModelForTokenClassification.from_pretrained(source)
        model.push_to_hub("me/copy")
        assert hub.card("me/copy").text == hub.card("me/cups").text
    randomised(model).push_to_hub("me/copy")
    assert "Not exact" in hub.card("me/copy").text
    assert "Certified" not in hub.card("me/copy").text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nfsm", "--push_to_hub", "no/such/name"], "Repo id"),
        (["nfsm", "--private"], "needs --push_to_hub"),
        (["probe-parity", "--push_to_hub", "me/probes"], "many models"),
        (["nfsm", "--push_to_hub", "me/cups"], "Cannot log in"),
    ],
)
def test_the_command_refuses_before_it_trains(words, message, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert main(["train", *words, "--output_dir", "out"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_failed_push_keeps_the_run_and_says_how_to_try_again(hub, capsys):
    assert main(["train", "nfsm", "--output_dir", "out", "--push_to_hub", "others/cups"]) == 2
    assert "hf_state.push_to_hub('out', 'others/cups')" in capsys.readouterr().err
    hs.push_to_hub("out", "me/cups")
    assert main(["certify", "me/cups"]) == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"", "model.safetensors"),
        ("adapter_config.json", b"{}", "holds an adapter"),
    ],
)
def test_a_folder_that_would_not_load_is_not_pushed(hub, name, content, message):
    backbone("hf_state").save_pretrained("out")
    Path("out", name).write_bytes(content)
    with pytest.raises((OSError, ValueError), match=message):
        hs.push_to_hub("out", "me/broken")
    assert hub.files("me/broken").keys() == {".gitattributes"}


def test_a_lens_loads_from_a_branch(base, tokenizer):
    frame = hs.LexFrame.fit(base, tokenizer, tokens(4, 8))
    frame.push_to_hub("me/lens", revision="dev")
    loaded = hs.LexFrame.from_pretrained("me/lens", base, tokenizer, revision="dev")
    torch.testing.assert_close(loaded.read("w3 w4", 1, order=0), frame.read("w3 w4", 1, order=0))
