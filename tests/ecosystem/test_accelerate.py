"""accelerate's `device_map`, with weights offloaded to the disk."""

import pytest
import torch
from backbones import backbone
from contract import CLOSE, MASKS, generate, tokens
from ecosystem.specimens import GRAFTS, WITH_THEIR_OWN_LOSS, every_specimen, specimen
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import hf_state as hs

# The last three read a weight outside the call of its module.
QUICK = ("hybrid", "window", "feedback-graft", "memory")


def offloaded(model, folder):
    """All but the embeddings stay on the disk until they are called."""
    model.save_pretrained(folder / "model")
    embed = model.get_input_embeddings().weight
    places = {
        name.rpartition(".")[0]: "cpu" if weight is embed else "disk"
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
    options = {"device_map": places, "offload_folder": folder / "offload"}
    loaded = AutoModelForCausalLM.from_pretrained(folder / "model", **options)
    assert sum(not weight.is_meta for weight in loaded.parameters()) == 1
    return loaded


@torch.no_grad()
def assert_same_outputs(loaded, model):
    mask = MASKS["left"]
    ids, real = tokens(*mask.shape), mask.bool()
    logits = (each(ids, attention_mask=mask).logits[real] for each in (loaded, model))
    assert_close(*logits, **CLOSE)
    assert torch.equal(*(generate(each, ids, attention_mask=mask) for each in (loaded, model)))


@pytest.mark.parametrize("name", every_specimen(QUICK, more=WITH_THEIR_OWN_LOSS))
def test_offloading_changes_no_output(tmp_path, name):
    model = specimen(name)
    assert_same_outputs(offloaded(model, tmp_path), model)


def test_an_offloaded_base_takes_grafts(tmp_path):
    base = backbone()
    model = hs.retrofit(offloaded(base, tmp_path), *GRAFTS["mix"], *GRAFTS["loop"])
    assert_same_outputs(model, base)


def test_a_retrofit_over_several_accelerators_is_refused():
    base, model = backbone(), specimen("mix")
    base.hf_device_map = model.hf_device_map = {"embeddings": 0, "layers": 1, "head": "cpu"}
    with pytest.raises(ValueError, match="several accelerators"):
        hs.retrofit(base, *GRAFTS["mix"])
    with pytest.raises(ValueError, match="several accelerators"):
        model(tokens())
