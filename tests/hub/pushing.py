"""Models to push, and checks of what comes back."""

import re

import torch
from contract import VOCAB, randomised, tokens
from peft import get_peft_model
from transformers import (
    AutoModelForCausalLM,
)

import hf_state as hs

WORDS = [*(f"w{i}" for i in range(VOCAB - 2)), "The"]
MIX = hs.Mix(hs.NFSM(num_heads=2, num_states=3), layers=[1])
LOADABLE = {"config.json", "modeling_hf_state.py", "tokenizer.json", "README.md"}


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
