"""A tiny model of each architecture and with each graft, and a tokenizer and texts for them."""

import pytest
import torch
from backbones import IDS, grafted
from contract import VOCAB, randomised
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainingArguments

import hf_state as hs

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijklmnopqrs"]
# To Latent, "a" opens a thought and "b" closes it.
TEXTS = ["c a a b e f g h i", "j k", "l m n a b o", "p q r s c d e f g h i j k", "s r q", "e e d c"]

SIZE = {"vocab_size": VOCAB, "hidden_size": 16, **IDS}
NFSM = hs.NFSM(num_heads=2, num_states=3, head_dim=4, conv_size=2, identity_bias=0.5)
DELTA = hs.DeltaProduct(num_heads=2, head_dim=4)
BASELINES = [hs.LSTM(), hs.Mamba(), hs.AUSSM(), hs.PDSSM(state_size=4), hs.FSRM(updates=2, width=8)]
NATIVE = {
    "hybrid": lambda: hs.StateConfig(**SIZE, mixers=[NFSM, hs.Attention(num_heads=2), DELTA]),
    "nfsm": lambda: hs.NFSMConfig(**SIZE, num_heads=4, num_states=4, identity_bias=0.5),
    "delta-product": lambda: hs.DeltaProductConfig(
        **SIZE, num_heads=2, head_dim=8, tie_word_embeddings=True
    ),
    "block-recurrent": lambda: hs.BlockRecurrentConfig(**SIZE, num_heads=2, block_size=4),
    "feedback": lambda: hs.FeedbackConfig(**SIZE, num_heads=2, block_size=3),
    "baselines": lambda: hs.StateConfig(**SIZE, mixers=BASELINES),
}
GRAFTS = {
    "mix": [hs.Mix(NFSM, layers=[0]), hs.Mix(DELTA, layers=[1], replace_attention=True)],
    "window": [hs.Mix(NFSM, layers=[1], source="embeddings")],
    "loop": [hs.Loop(layers=[1, 2])],
    "growing-loop": [hs.Loop(layers=[1], passes=1, growth=1, inject=True)],
    "attractor": [hs.Loop(layers=[1], passes=40, attractor="settle", tolerance=1e-6)],
    "feedback-graft": [hs.Feedback(source=2, target=0, block_size=3)],
    "recirculate": [hs.Recirculate(source=2, target=0, alpha=0.3, ramp=3, adaptive=True)],
    "memory": [hs.Memory(num_tokens=2, segment_length=4)],
    "latent": [hs.Latent(start=WORDS.index("a"), end=WORDS.index("b"))],
}
WITH_THEIR_OWN_LOSS = {
    "ponder_cost": [hs.Loop(layers=[1], passes=3, ponder_cost=0.1)],
    "Pause": [hs.Pause(token=WORDS.index("e"))],
}
ONE_OF_EACH_KIND = ("hybrid", "mix", pytest.param("window", marks=pytest.mark.slow))


def specimen(name):
    torch.manual_seed(0)
    if name in NATIVE:
        return randomised(AutoModelForCausalLM.from_config(NATIVE[name]()))
    return grafted(*(GRAFTS | WITH_THEIR_OWN_LOSS)[name], window=6 if name == "window" else None)


def every_specimen(quick=("hybrid", "mix"), more=()):
    names = [*NATIVE, *GRAFTS, *more]
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def under_head(auto, name, folder, **options):
    specimen(name).save_pretrained(folder)
    return auto.from_pretrained(folder, **options)


def word_tokenizer():
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        **dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False)),
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}<s>{% endif %}",
    )


def encode(text):
    return torch.tensor([[WORDS.index(word) for word in text.split()]])


def arguments(folder, kind=TrainingArguments, **options):
    """One step of plain gradient descent at rate 1, which leaves the gradient in the weights."""
    descent = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(folder), **{**descent, **quiet, **options})
