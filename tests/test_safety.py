"""No saved file runs code or is a pickle, damage is named, and a failed save loses nothing."""

import json
import os
import resource
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from backbones import backbone
from contract import VOCAB, assert_same_weights, randomised, tokens
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    TrainingArguments,
)

import hf_state as hs
from hf_state.models.loading import load_model
from hf_state.recipes import cli
from hf_state.tasks import build_tokenizer, load_task

MIX = hs.Mix(hs.NFSM(num_heads=2, num_states=3), layers=[1])
CANARY = """
import pathlib
pathlib.Path({marker!r}).touch()
class Thing: pass
def generate(*args, **kwargs): pass
"""
AUTO_MAP = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "canary.Thing")
WEIGHTS = {
    "native": "model.safetensors",
    "whole": "model.safetensors",
    "sharded": "model-00001-of-00002.safetensors",
    "grafts": "model.grafts.safetensors",
    "adapter": "adapter_model.safetensors",
}
load = AutoModelForCausalLM.from_pretrained


def new_retrofit(base="base"):
    model = hs.retrofit(load(base), MIX)
    randomised(model.grafts)
    return model


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        backbone("gpt2").save_pretrained("base")
        backbone("hf_state").save_pretrained("native")
        model = new_retrofit()
        model.config.base_name_or_path = "base"  # so that a copy of all this refers to itself
        model.save_pretrained("grafts", grafts_only=True)
        model.save_pretrained("whole")
        model.save_pretrained("sharded", max_shard_size=3 * model.num_parameters())
        for folder, name in (("whole", "adapter"), ("base", "base-adapter")):
            model = load(folder)
            get_peft_model(model, hs.lora_config(model, r=2)).save_pretrained(name)
        for folder in root.iterdir():
            build_tokenizer([f"w{i}" for i in range(VOCAB - 2)]).save_pretrained(folder)
    return root


@pytest.fixture(autouse=True)
def _saved(originals, tmp_path, monkeypatch):
    """Copies of the saves, with a module beside each that must never run, and no way out."""
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for folder in (*tmp_path.iterdir(), tmp_path):
        (folder / "canary.py").write_text(CANARY.format(marker=str(tmp_path / "ran")))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr("builtins.input", lambda _: "y")  # a user who agrees to anything
    monkeypatch.setattr(
        "transformers.modeling_utils.lazy_import_flash_attention",
        lambda *_, **__: (tmp_path / "ran").touch(),
    )
    yield
    sys.modules.pop("canary", None)
    assert not (tmp_path / "ran").exists()


def edit(path, *keys, **changes):
    part = content = json.loads(Path(path).read_text())
    for key in keys:
        part = part[key]
    part.update(changes)
    Path(path).write_text(json.dumps(content))


def lens(folder):
    return cli.main(["lens", folder, "--text", "w3", "--html", "page.html"])


def assert_command_refuses(folder, capsys, *causes):
    assert lens(folder) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert all(cause in message for cause in causes), message


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


@pytest.mark.parametrize(
    ("folder", "file", "pickle"),
    [
        ("native", "native/model.safetensors", "pytorch_model.bin"),
        ("whole", "whole/model.safetensors", "pytorch_model.bin"),
        ("grafts", "base/model.safetensors", "pytorch_model.bin"),
        ("adapter", "adapter/adapter_model.safetensors", "adapter_model.bin"),
        ("base", "base/model.safetensors", "pytorch_model.bin"),
        ("base-adapter", "base/model.safetensors", "pytorch_model.bin"),
        ("base-adapter", "base-adapter/adapter_model.safetensors", "adapter_model.bin"),
    ],
)
def test_pickled_weights_are_refused(folder, file, pickle, capsys):
    torch.save(load_file(file), Path(file).with_name(pickle))
    Path(file).unlink()
    assert_command_refuses(folder, capsys, f"{pickle} is a pickle")
    if folder in WEIGHTS:
        with pytest.raises(FileNotFoundError, match=f"{pickle} is a pickle"):
            load(folder)


def test_a_pickle_on_the_hub_is_refused(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for folder in ("native", "base"):
        config = Path(folder, "config.json").read_bytes()
        hub.add(f"me/{folder}", {"config.json": config, "pytorch_model.bin": b"a pickle"})
    with pytest.raises(FileNotFoundError, match="is a pickle"):
        load("me/native")
    with pytest.raises(FileNotFoundError, match="is a pickle"):
        load("grafts", base_name_or_path="me/base")


def test_a_base_on_the_hub_is_found_beside_a_folder_of_its_owners_name(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hub.add("me/base", contents("base"))
    Path("me").mkdir()
    assert_same_weights(load("grafts", base_name_or_path="me/base"), load("grafts"))


def test_no_field_or_option_leads_to_a_pickle():
    torch.save(load_file("native/model.safetensors"), "native/adapter_model.bin")
    with pytest.raises(ValueError, match="safetensors only"):
        load("native", use_safetensors=False)
    with pytest.raises(FileNotFoundError, match="is a pickle"):
        load("whole").load_adapter("native")
    edit("native/config.json", transformers_weights="adapter_model.bin")
    with pytest.raises(ValueError, match="transformers_weights"):
        load("native")
    edit("sharded/model.safetensors.index.json", "weight_map", extra="a.bin")
    with pytest.raises(ValueError, match=r"lists a\.bin"):
        load("sharded")
    load("whole").save_pretrained("again", safe_serialization=False)
    assert {path.suffix for path in Path("again").iterdir()} == {".json", ".py", ".safetensors"}


def train(steps_done=None):
    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = state.global_step == steps_done

    rows = [{"input_ids": list(range(3, 9))}] * 2
    args = TrainingArguments("run", save_steps=1, use_cpu=True, disable_tqdm=True)
    hs.train(load("whole"), rows, args, stages=[hs.Stage(steps=2)], callbacks=[Stop()])


def test_a_checkpoint_of_training_runs_no_code_and_its_damage_is_named():
    with pytest.raises(InterruptedError):
        train(steps_done=1)
    folder = Path("run/stage-1/checkpoint-1")
    pickles = ["optimizer.pt", "rng_state.pth", "scheduler.pt"]
    others = ["run.json", "trained.safetensors"]
    assert {path.name for path in folder.iterdir()} == {*pickles, *others, "trainer_state.json"}
    for path in (folder / name for name in (*pickles, *others)):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(ValueError, match=f"{path} is damaged"):
            train()
        if path.name in pickles:
            torch.save(Trap(), path)
            with pytest.raises(Exception, match="Weights only load failed"):
                train()
        path.write_bytes(whole)
    edit(folder / "run.json", format_version=2, stages=[{"type": "novel"}])
    with pytest.raises(ValueError, match=r"run\.json has format version 2.*Upgrade"):
        train()


@pytest.mark.parametrize(
    "recipe",
    [
        "retrofit\nbase: base\neval_length: 8\nstages: [{steps: 2, length: 8, lora_rank: 2}]",
        "language_model\nmodel: {model_type: hf_state_nfsm, hidden_size: 8}\nmax_steps: 2",
    ],
    ids=["retrofit", "language_model"],
)
def test_a_finished_run_leaves_no_pickle(recipe):
    Path("text.txt").write_text("w3 w4 w5 w6 " * 2000)
    Path("run.yaml").write_text(f"recipe: {recipe}\ntext: text.txt\ntraining: {{save_steps: 1}}")
    assert cli.main(["train", "run.yaml", "--output_dir", "out"]) == 0
    kinds = {path.suffix for path in Path("out").rglob("*")}
    assert kinds == {".json", ".md", ".py", ".safetensors"}
    assert json.loads(Path("out/results.json").read_text())["format_version"] == 1


def test_the_canary_does_run_where_transformers_is_left_to_itself():
    edit("base/config.json", model_type="novel", auto_map=AUTO_MAP)
    with pytest.raises(AttributeError):
        AutoConfig.from_pretrained("base")
    Path("ran").unlink()


@pytest.mark.parametrize("trust", [None, True])
def test_code_beside_a_model_stays_unused(trust):
    ids, expected = tokens(), load("whole")
    edit("whole/config.json", auto_map=AUTO_MAP, _auto_class="AutoConfig")
    edit("whole/config.json", "text_config", auto_map=AUTO_MAP, _auto_class="AutoConfig")
    edit("whole/generation_config.json", custom_generate="whole", trust_remote_code=True)
    Path("whole/custom_generate").mkdir()
    shutil.copy("canary.py", "whole/custom_generate/generate.py")
    model = load("whole", trust_remote_code=trust)
    generated = [m.generate(ids, max_new_tokens=2) for m in (model, expected)]
    assert torch.equal(*generated)
    model.save_pretrained("again")
    assert "canary" not in Path("again/config.json").read_text()


@pytest.mark.parametrize(
    ("folder", "file", "keys", "changes", "cause"),
    [
        ("native", "config.json", ("mixers", 0), {"type": "canary.Thing"}, "Unknown type"),
        ("whole", "config.json", ("grafts", 0, "mixer"), {"type": "canary"}, "Unknown type"),
        *(
            ("whole", "config.json", ("text_config",), {"auto_map": AUTO_MAP, **kind}, cause)
            for kind, cause in [
                ({"model_type": "canary.Thing"}, "Unrecognized model type"),
                ({"model_type": "vit"}, "Unrecognized configuration"),  # which has no causal LM
            ]
        ),
        ("native", "config.json", (), {"attn_implementation": "me/kernel"}, "names code"),
        (
            *("whole", "config.json", ()),
            {"attn_implementation": {"text_config": "me/kernel"}},
            "names code",
        ),
        (
            *("native", "config.json", ()),
            {"attribute_map": {"a": "_attn_implementation"}, "a": "me/kernel"},
            "names code",
        ),
        ("grafts", "../base/config.json", (), {"attn_implementation": "me/kernel"}, "names code"),
        (
            *("grafts", "../base/config.json", ()),
            {"model_type": "novel", "auto_map": AUTO_MAP},
            "custom code",
        ),
        ("whole", "config.json", ("text_config",), {"dtype": "onnx"}, "the dtype 'onnx'"),
        ("grafts", "../base/config.json", (), {"dtype": "onnx"}, "the dtype 'onnx'"),
        ("grafts", "config.json", (), {"base_name_or_path": None}, "needs a base_name_or_path"),
        ("grafts", "config.json", (), {"base_name_or_path": "grafts"}, "cannot be the base"),
        (
            *("adapter", "adapter_config.json", ()),
            {"megatron_config": {"a": 1}, "megatron_core": "canary"},
            "imports a module",
        ),
    ],
)
def test_a_field_that_names_code_is_refused(folder, file, keys, changes, cause, capsys):
    edit(Path(folder, file), *keys, **changes)
    with pytest.raises(ValueError, match=cause):
        load(folder)
    assert_command_refuses(folder, capsys, cause)


def test_a_backbones_own_choice_of_kernel_is_not_followed():
    edit("whole/config.json", "text_config", attn_implementation="me/kernel")
    assert load("whole").backbone.config._attn_implementation == "sdpa"


def test_a_tokenizer_that_is_code_is_not_loaded(capsys):
    named = {"AutoTokenizer": ["canary.Thing", None]}
    edit("native/tokenizer_config.json", tokenizer_class="Thing", auto_map=named)
    assert_command_refuses("native", capsys, "custom code")


@pytest.mark.parametrize(
    "text",
    [
        "recipe: canary:Thing",
        "recipe: !!python/name:canary.Thing",
        "recipe: nfsm\ntask: !!python/object/apply:canary.Thing []",
        "recipe: retrofit\nbase: base\ntext: t\nstages: [{class_path: canary.Thing}]",
        "recipe: retrofit\nbase: base\ntext: t\nstages: [{steps: {class_path: canary.Thing}}]",
    ],
)
def test_a_training_config_imports_nothing(text):
    Path("config.yaml").write_text(text)
    assert cli.main(["train", "config.yaml", "--output_dir", "out"]) == 2


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
@pytest.mark.parametrize(
    ("folder", "file"),
    [
        *((folder, f"{folder}/{name}") for folder, name in WEIGHTS.items()),
        ("sharded", "sharded/model.safetensors.index.json"),
        ("native", "native/config.json"),
        ("native", "native/generation_config.json"),
        ("grafts", "grafts/generation_config.json"),
        ("grafts", "base/model.safetensors"),
        ("adapter", "whole/model.safetensors"),
    ],
)
def test_a_truncated_file_is_named(folder, file, kept, capsys):
    os.truncate(file, int(kept * Path(file).stat().st_size))
    # transformers reads config.json itself, and raises an OSError.
    with pytest.raises((ValueError, OSError), match=f"{file}.* is (damaged|not a valid JSON)"):
        load(folder)
    assert_command_refuses(folder, capsys, f"{file} is damaged")


@pytest.mark.parametrize(
    "file", ["adapter/adapter_config.json", "base/model.safetensors", "base/tokenizer.json"]
)
def test_the_command_names_what_transformers_alone_would_not(file, capsys):
    os.truncate(file, 40)
    assert_command_refuses(Path(file).parent.name, capsys, f"{file} is damaged")


@pytest.mark.parametrize("file", ["native/config.json", "native/generation_config.json"])
def test_a_byte_order_mark_is_named(file, capsys):
    Path(file).write_text(Path(file).read_text(), encoding="utf-8-sig")
    assert_command_refuses("native", capsys, file, "no BOM")


def test_a_missing_shard_is_named():
    Path("sharded", WEIGHTS["sharded"]).unlink()
    with pytest.raises(FileNotFoundError, match=WEIGHTS["sharded"]):
        load("sharded")


def drop(file, part):
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del weights[next(name for name in sorted(weights) if part in name)]
    save_file(weights, file)


@pytest.mark.parametrize(
    ("folder", "file", "part"),
    [
        ("native", "native/model.safetensors", "mixer_norm"),
        ("native", "native/model.safetensors", "lm_head"),
        ("whole", "whole/model.safetensors", "gate"),
        ("grafts", "grafts/model.grafts.safetensors", "gate"),
        ("adapter", "adapter/adapter_model.safetensors", "lora_A"),
        ("adapter", "adapter/adapter_model.safetensors", "gate"),
        ("adapter", "whole/model.safetensors", "ln_f"),
        ("base", "base/model.safetensors", "ln_f"),
        ("base-adapter", "base/model.safetensors", "ln_f"),
        ("base-adapter", "base-adapter/adapter_model.safetensors", "lora_A"),
    ],
)
def test_a_missing_weight_does_not_become_a_random_one(folder, file, part):
    load_model(AutoModelForCausalLM, folder)
    drop(file, part)
    with pytest.raises(ValueError, match=f"{Path(file).parent}.*do not fit.*lack .*{part}"):
        load(folder) if folder in WEIGHTS else load_model(AutoModelForCausalLM, folder)


@pytest.mark.parametrize("folder", ["native", "whole", "grafts"])
def test_only_a_head_may_be_new(folder):
    AutoModelForTokenClassification.from_pretrained(folder, num_labels=3).save_pretrained("tagger")
    with pytest.raises(ValueError, match=r"score\.bias has the shape \[3\] in place of \[5\]"):
        AutoModelForTokenClassification.from_pretrained("tagger", num_labels=5)
    resized = {"num_labels": 5, "ignore_mismatched_sizes": True}
    assert len(AutoModelForTokenClassification.from_pretrained("tagger", **resized).score.bias) == 5
    drop(Path(folder, WEIGHTS[folder]), "norm" if folder == "native" else "gate")
    for auto in (AutoModel, AutoModelForTokenClassification):
        with pytest.raises(ValueError, match="do not fit"):
            auto.from_pretrained(folder)


@contextmanager
def disk_full_after(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(Exception, match="too large"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


KINDS = {"whole": {}, "sharded": {"max_shard_size": 20_000}, "grafts": {"grafts_only": True}}


@pytest.mark.parametrize("after", KINDS)
@pytest.mark.parametrize("before", ["native", *KINDS])
def test_one_kind_of_save_replaces_another_or_leaves_it_whole(before, after):
    files, model = contents(before), new_retrofit()
    randomised(model.grafts)
    with disk_full_after(2_500):  # room for the config alone
        model.save_pretrained(before, **KINDS[after])
    assert contents(before) == files

    model.save_pretrained(before, **KINDS[after])
    model.save_pretrained("alone", **KINDS[after])
    assert_same_weights(load(before), model)
    others = {name: files[name] for name in files if "tokenizer" in name or "canary" in name}
    assert contents(before) == contents("alone") | others


def test_grafts_without_parameters_are_saved():
    model, ids = hs.retrofit(load("base"), hs.Recirculate(source=1, target=0)), tokens()
    model.save_pretrained("whole", grafts_only=True)
    assert torch.equal(load("whole")(ids).logits, model(ids).logits)


def test_a_classifiers_grafts_load_under_the_language_models_head():
    AutoModelForTokenClassification.from_pretrained(
        "whole", base_name_or_path="base"
    ).save_pretrained("tagger", grafts_only=True)
    assert_same_weights(load("tagger"), load("whole"))


def test_only_the_main_process_writes():
    files = contents("whole")
    backbone("hf_state").save_pretrained("whole", is_main_process=False)
    assert contents("whole") == files


def test_a_failed_write_keeps_a_lens_a_page_a_config_and_an_automaton():
    frame = hs.LexFrame.fit(load("native"), texts=tokens().tolist())
    page, machine = frame.page(tokens(1)), load_task("cups")
    for save in (
        lambda: frame.save_pretrained("out"),
        lambda: page.save("out/page.html"),
        lambda: hs.NFSMConfig().save_pretrained("out"),
        lambda: machine.write("out/cups.json"),
        lambda: machine.draw("out/cups.dot"),
    ):
        save()
        files = contents("out")
        with disk_full_after(100):
            save()
        assert contents("out") == files


def test_a_whole_save_holds_no_local_path(tmp_path):
    model = new_retrofit(tmp_path / "base")
    model.save_pretrained(tmp_path / "out")
    assert not any(tmp_path.name.encode() in content for content in contents("out").values())
    assert model.config.base_name_or_path == str(tmp_path / "base")
    model.config.base_name_or_path = "me/base"
    model.save_pretrained("out")
    assert AutoConfig.from_pretrained("out").base_name_or_path == "me/base"


@pytest.mark.parametrize("name", ["num_states", "hidden_size"])
def test_a_misspelt_option_of_a_config_is_corrected(name):
    with pytest.raises(ValueError, match=f"no option '{name[:-1]}'; is it {name}"):
        hs.NFSMConfig(**{name[:-1]: 8})
