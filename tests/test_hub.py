"""Pushing and loading again, with the real client and a stand-in Hub on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from backbones import backbone
from contract import VOCAB, randomised, tokens
from huggingface_hub import RepoCard
from peft import AutoPeftModelForCausalLM, get_peft_model
from stand_in_hub import TOKEN
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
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
CLASSIFIERS = [AutoModelForSequenceClassification, AutoModelForTokenClassification]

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


def test_a_native_model_comes_back_with_its_tokenizer_and_card(hub, tokenizer):
    model = backbone("hf_state")
    results = {"loss": np.float32(1.25)}
    commit = model.push_to_hub("native", tokenizer=tokenizer, results=results, tags="toy")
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
    assert type(use(hub, "me/native")["generate"].model) is type(model)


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
    assert "saved as grafts alone" in hub.card("me/grafts").text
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
    with pytest.raises(ValueError, match="no state_dict"):
        model.save_pretrained("state", state_dict={}, push_to_hub=True)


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
        (["nfsm", "--push_to_hub", "me/cups"], "Invalid user token"),
    ],
)
def test_the_command_refuses_before_it_trains(words, message, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert main(["train", *words, "--output_dir", "out"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_failed_push_keeps_the_run_and_says_how_to_try_again(hub, capsys):
    words = ["train", "nfsm", "--output_dir", "out", "--private", "--push_to_hub"]
    assert main([*words, "others/cups"]) == 2
    assert "hf_state.push_to_hub('out', 'others/cups', private=True)" in capsys.readouterr().err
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
    assert not hub.repos


def test_a_lens_loads_from_a_branch(base, tokenizer):
    frame = hs.LexFrame.fit(base, tokenizer, tokens(4, 8))
    frame.push_to_hub("me/lens", revision="dev")
    loaded = hs.LexFrame.from_pretrained("me/lens", base, tokenizer, revision="dev")
    torch.testing.assert_close(loaded.read("w3 w4", 1, order=0), frame.read("w3 w4", 1, order=0))


@pytest.mark.parametrize("head", [AutoModel, *CLASSIFIERS])
def test_every_head_comes_back_by_its_cards_code(hub, base, head):
    retrofitted(base).push_to_hub("me/state")
    model = head.from_pretrained("me/state", num_labels=3, dtype=torch.bfloat16)
    model.push_to_hub("me/head")
    ids = tokens()
    torch.testing.assert_close(use(hub, "me/head")["model"](ids)[0], model(ids)[0])


@pytest.mark.parametrize("head", CLASSIFIERS)
def test_an_adapter_with_a_new_head_comes_back_by_its_cards_code(hub, base, head):
    retrofitted(base).push_to_hub("me/state")
    hs.push_to_hub(model := adapted(head.from_pretrained("me/state", num_labels=3)), "me/adapter")
    ids = tokens()
    torch.testing.assert_close(use(hub, "me/adapter")["model"](ids).logits, model(ids).logits)


@pytest.mark.parametrize("home", ["hub", "folder"])
def test_an_adapter_whose_base_has_changed_since_is_refused(hub, base, home):
    model = retrofitted(base)
    (model.push_to_hub if home == "hub" else model.save_pretrained)("me/state")
    model.backbone.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    with pytest.raises(ValueError, match=r"up_proj\.weight differs from that in .*me/state"):
        hs.push_to_hub(adapted(model), "me/adapter")
    assert "me/adapter" not in hub.repos


def test_an_adapter_replaces_an_adapter_and_hides_no_other_model(hub, base):
    for name in ("me/one", "me/two", "me/two"):
        retrofitted(AutoModelForCausalLM.from_pretrained("me/base")).push_to_hub(name)
        hs.push_to_hub(model := adapted(AutoModelForCausalLM.from_pretrained(name)), "me/adapter")
        assert hub.card("me/adapter").data.base_model == name
    files = hub.files("me/one")
    with pytest.raises(ValueError, match="me/one holds a model"):
        hs.push_to_hub(model, "me/one")
    assert hub.files("me/one") == files


def test_a_lens_leaves_its_hosts_tokenizer_and_metadata(hub, base):
    files, data = hub.files("me/base"), hub.card("me/base").data.to_dict()
    hs.LexFrame.fit(base, build_tokenizer(WORDS[::-1]), tokens(4, 8)).push_to_hub("me/base")
    changed = {name for name, content in hub.files("me/base").items() if files.get(name) != content}
    assert changed == {"README.md", "lexframe.safetensors"}
    assert hub.card("me/base").data.to_dict() == data | {"tags": ["hf_state", "lexframe"]}


def test_a_lens_names_only_a_model_that_it_loads_onto(hub, base, tokenizer):
    hs.LexFrame.fit(base.bfloat16(), tokenizer, tokens(4, 8)).push_to_hub("me/lens")
    assert use(hub, "me/lens")["name"] == hub.card("me/lens").data.base_model == "me/base"
    frame = hs.LexFrame.fit(randomised(base), tokenizer, tokens(4, 8))
    with pytest.warns(UserWarning, match="its model, which is not on the Hub"):
        frame.push_to_hub("me/lens")
    assert hub.card("me/lens").data.base_model is None


@pytest.mark.parametrize("way", ["folder", "folder with no card", "reloaded", "saved"])
def test_a_certificate_does_not_outlive_its_weights(hub, way):
    hs.compile_automaton(load_task("cups")).push_to_hub("me/cups")
    assert "Certified" in hub.card("me/cups").text
    model = randomised(AutoModelForTokenClassification.from_pretrained("me/cups"))
    Path("out").mkdir()
    if way != "folder with no card":
        Path("out/README.md").write_bytes(hub.files("me/cups")["README.md"])
    Path("out/results.json").write_text('{"format_version": 1, "accuracy": 1}')
    model.save_pretrained("out", push_to_hub=way == "saved", repo_id="me/cups")
    if way == "reloaded":
        AutoModelForTokenClassification.from_pretrained("out").push_to_hub("me/cups")
    elif way != "saved":
        hs.push_to_hub("out", "me/cups")
    assert "Not exact" in hub.card("me/cups").text
    assert "Certified" not in hub.card("me/cups").text
    assert "results.json" not in hub.files("me/cups")


def test_a_certificate_is_for_the_dtype_and_tokenizer_that_go_up(hub):
    model = hs.compile_automaton(task := load_task("cups")).bfloat16()
    with pytest.raises(ValueError, match=r"not those of config\.symbols"):
        model.push_to_hub("me/cups", tokenizer=build_tokenizer(task.symbols[::-1]))
    model.push_to_hub("me/cups")
    assert "In bfloat16, every decision" in hub.card("me/cups").text
    model.config.symbols = [f"new-{symbol}" for symbol in task.symbols]
    model.push_to_hub("me/cups")
    assert "**Not certified.**" in hub.card("me/cups").text


def test_a_second_push_keeps_the_base_and_results_of_unchanged_weights(hub, tokenizer):
    backbone("hf_state").push_to_hub("me/first", tokenizer=tokenizer)
    model = randomised(AutoModelForCausalLM.from_pretrained("me/first"))
    model.push_to_hub("me/tuned", results={"score": 7})
    for changed in (False, True):
        (randomised(model) if changed else model).push_to_hub("me/tuned")
        assert hub.card("me/tuned").data.base_model == "me/first"
        assert ("score" in hub.card("me/tuned").text) != changed


@pytest.mark.parametrize("through_a_folder", [False, True])
def test_a_tokenizer_comes_with_all_its_templates_and_none_of_an_earlier_one(
    tokenizer, through_a_folder, tmp_path_factory
):
    model = backbone("hf_state")
    for templates in ({"default": "a", "tools": "b"}, {"default": "c", "rag": "d"}, None):
        tokenizer.chat_template = templates
        if through_a_folder:
            model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
            tokenizer.save_pretrained(folder)
            hs.push_to_hub(folder, "me/chat")
        else:
            model.push_to_hub("me/chat", tokenizer=tokenizer)
        assert AutoTokenizer.from_pretrained("me/chat").chat_template == templates


@pytest.mark.parametrize(
    ("metadata", "kept"),
    [
        ("", {}),
        ("---\ntags: null\nlicense: mit\n---\n", {"license": "mit"}),
        ("\ufeff---\r\ntags: toy\r\n---\r\n", {"tags": ["toy", "hf_state"]}),
        ("---\nmodel-index: [{name: a}]\n---\n", {"model-index": [{"name": "a"}]}),
        (
            "<!-- hf_state: each push rewrites the model section, from here to its end mark. -->\n",
            {},
        ),
    ],
)
def test_an_owners_card_and_results_survive(hub, tokenizer, metadata, kept):
    hub.add("me/own", {"README.md": f"{metadata}Mine.\r\n".encode(), "results.json": b"[1]"})
    for _ in range(2):
        backbone("hf_state").push_to_hub("me/own", tokenizer=tokenizer)
        card = RepoCard(hub.files("me/own")["README.md"].decode())
        assert card.text.count("Mine.\n") == card.text.count("## Limits") == 1
        assert card.data.to_dict().items() >= kept.items()
    assert hub.files("me/own")["results.json"] == b"[1]"


def test_a_folders_own_card_is_built_on(hub):
    backbone("hf_state").save_pretrained("out")
    Path("out/README.md").write_text("---\nlicense: mit\n---\nMine.\n")
    hs.push_to_hub("out", "me/native")
    card = hub.card("me/native")
    assert (card.data.license, card.text.split()[0]) == ("mit", "Mine.")
    assert "## Limits" in card.text


def test_a_token_is_enough_for_private_work(hub, base, monkeypatch, tmp_path):
    hub.repos["me/base"].private = True
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", "absent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    model = retrofitted(base)
    model.push_to_hub("state", grafts_only=True, private=True, token=TOKEN)
    hs.push_to_hub(model := adapted(model), "adapter", private=True, token=TOKEN)
    assert "tokenizer.json" in hub.files("me/adapter")
    assert_loads("me/adapter", model, token=TOKEN)


def test_private_work_does_not_go_into_a_public_repository(hub, base, capsys):
    files = hub.files("me/base")
    with pytest.raises(ValueError, match="me/base is public"):
        retrofitted(base).push_to_hub("me/base", private=True)
    assert main(["train", "nfsm", "--output_dir", "o", "--push_to_hub", "base", "--private"]) == 2
    assert "nothing was trained. me/base is public" in capsys.readouterr().err
    assert hub.files("me/base") == files


def test_a_lens_fitted_again_goes_up_without_the_earlier_ones_tables(hub, base, tokenizer):
    hs.LexFrame.fit(base, tokenizer, tokens(4, 8)).push_to_hub("me/lens", results={"earlier": 1})
    (frame := hs.LexFrame.fit(base, tokenizer, tokens(5, 8))).save_pretrained("lens")
    Path("lens/README.md").write_bytes(hub.files("me/lens")["README.md"])
    Path("lens/tables.md").write_text("earlier")
    hs.push_to_hub("lens", "me/lens")
    assert not any(b"earlier" in content for content in hub.files("me/lens").values())
    loaded = hs.LexFrame.from_pretrained("me/lens", base, tokenizer)
    torch.testing.assert_close(loaded.read("w3 w4", 1, order=0), frame.read("w3 w4", 1, order=0))
