"""A saved frame loads onto the model that it was fitted to, however wrapped, and no other."""

import pytest
import torch
from backbones import backbone
from contract import tokens
from peft import get_peft_model
from transformers import AutoModelForCausalLM

import hf_state as hs
from hf_state.lens.frame import LexFrame


def test_another_window_or_graft_option_is_refused(tmp_path):
    base = backbone()

    def model(alpha=0.2, window=6):
        return hs.retrofit(base, hs.Recirculate(source=1, target=0, alpha=alpha), window=window)

    LexFrame.fit(model(), texts=tokens()).save_pretrained(tmp_path)
    LexFrame.from_pretrained(tmp_path, model())
    for other in (model(window=12), model(alpha=0.3)):
        with pytest.raises(ValueError, match="another model"):
            LexFrame.from_pretrained(tmp_path, other)


def test_a_frame_follows_its_adapter(tmp_path):
    backbone().save_pretrained(tmp_path / "base")
    base, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tokens()
    config = hs.lora_config(base, r=2, init_lora_weights=False)
    model = get_peft_model(base, config)
    model.save_pretrained(tmp_path / "adapter")
    frame = LexFrame.fit(model, texts=ids)
    frame.save_pretrained(tmp_path / "frame")
    unwrapped = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    loaded = LexFrame.from_pretrained(tmp_path / "frame", unwrapped)
    torch.testing.assert_close(loaded.read(ids, 1), frame.read(ids, 1))
    with model.disable_adapter(), pytest.raises(ValueError, match="another model"):
        LexFrame.from_pretrained(tmp_path / "frame", model)

    model.add_adapter("other", config)
    LexFrame.fit(model, texts=ids).save_pretrained(tmp_path / "two")
    model.set_adapter("other")
    with pytest.raises(ValueError, match="another model"):
        LexFrame.from_pretrained(tmp_path / "two", model)


def test_the_trial_runs_allow_for_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        frame = LexFrame.fit(hs.retrofit(backbone()), texts=tokens())
        assert frame.read(tokens(), 1).isfinite().all()
