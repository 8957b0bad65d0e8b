"""A one-layer NFSM classifier whose weights hold one table of logits for each symbol.

Its embeddings are frozen, and normalise to one-hot vectors. Column a of the mixer's `transition`
is then symbol a's table, so that a step on one symbol disturbs no other, and a table can be edited.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForTokenClassification, PreTrainedModel

from hf_state.automata.automaton import Automaton
from hf_state.mixers.nfsm import NFSM, NFSMMixer
from hf_state.models.configs import NFSMConfig
from hf_state.tasks.encoding import config_fields

_LEAST_WIDTH = 64
# Small beside a state's value vector, so that the label follows the state and not the last symbol.
_EMBEDDING_SCALE = 0.05
_TABLE_NOISE = 0.5


@torch.no_grad()
def build_classifier(target: Automaton, spec: NFSM, intermediate_size: int) -> PreTrainedModel:
    """An untrained model. Only the names of the target's symbols and labels shape it."""
    fields = config_fields(target)
    config = NFSMConfig(
        hidden_size=max(_LEAST_WIDTH, fields["vocab_size"]),
        intermediate_size=intermediate_size,
        num_hidden_layers=1,
        **{name: value for name, value in spec.to_dict().items() if name != "type"},
        **fields,
    )
    model = AutoModelForTokenClassification.from_config(config)
    embeddings, norm = model.get_input_embeddings().weight, model.model.layers[0].mixer_norm
    embeddings.copy_(_EMBEDDING_SCALE * torch.eye(*embeddings.shape))
    norm.weight.div_(norm(embeddings)[0, 0])
    mixer = mixer_of(model)
    mixer.transition.weight.zero_()
    learned_logits(model).normal_(std=_TABLE_NOISE)
    # With the bias fixed, weight decay draws a row that the data leaves alone back to the identity.
    for parameter in (embeddings, norm.weight, mixer.bias):
        parameter.requires_grad_(False)
    return model


def mixer_of(model: Any) -> NFSMMixer:
    return model.model.layers[0].mixer


def learned_logits(model: PreTrainedModel) -> Tensor:
    """A view `[Σ K_h², symbols]` of the weights: each symbol's θ, less the mixer's bias."""
    return mixer_of(model).transition.weight[:, : len(model.config.symbols)]


@torch.no_grad()
def harden(model: PreTrainedModel, lead: float) -> None:
    """Put each row's chosen state `lead` further ahead, which changes no table."""
    mixer, learned = mixer_of(model), learned_logits(model)
    areas = [size * size for size in mixer.sizes]
    for size, head, bias in zip(
        mixer.sizes, learned.split(areas), mixer.bias.split(areas), strict=True
    ):
        chosen = (head + bias[:, None]).view(size, size, -1).argmax(dim=1)
        head += lead * F.one_hot(chosen, size).transpose(1, 2).flatten(0, 1)


@torch.no_grad()
def leads(model: PreTrainedModel, input_ids: Tensor, labels: Tensor) -> Tensor:
    """How far the right label's logit is ahead of every other, `[B, T]`."""
    logits, right = model(input_ids=input_ids).logits, labels[..., None]
    return logits.gather(-1, right)[..., 0] - logits.scatter(-1, right, -torch.inf).amax(dim=-1)


@torch.no_grad()
def prune(model: PreTrainedModel, input_ids: Tensor, labels: Tensor, lead: float) -> None:
    """Silence every head without which these labels still `lead`, the faintest first.

    A silent head has its mean value vector in every state. It can no longer cause a rare error, and
    the certifier need not follow it.
    """
    mixer, seen = mixer_of(model), []
    with mixer.out_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(input_ids=input_ids)
    values = torch.cat(seen, dim=1).view(-1, len(mixer.sizes), mixer.spec.head_dim)
    means = values.mean(dim=0)
    for head in values.var(dim=0, correction=0).sum(dim=-1).argsort().tolist():
        kept = mixer.values[head].clone()
        mixer.values[head] = means[head]
        if leads(model, input_ids, labels).min() < lead:
            mixer.values[head] = kept


def heads_in_use(model: PreTrainedModel) -> list[int]:
    """The sizes of the heads that `prune` has not silenced."""
    mixer = mixer_of(model)
    heads = zip(mixer.sizes, mixer.values, strict=True)
    return [size for size, values in heads if (values[:size] != values[0]).any()]
