"""Aiming a `Mix` at the places where answers are due, before it is trained on them.

A `Mix` writes `W_o(silu(A·x) * state)`, with x the normed hidden state. Nearly all of x is the same
at every question, so gradients find the part that says what is asked only slowly, and meanwhile
the write grows on all text. Ridge regressions on the frozen backbone's states put both right.
`aimed` needs to know only where the answers stand. `fit_selectors` is also told what each one asks,
and reads that with half the error.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hf_state.training.rows import IGNORED
from hf_state.training.sites import Site, mix_sites, record

# `A·x` away from answers. The trained part of A moves it by up to 45 on prose, so -24 left the
# write open often enough to cost 6% in perplexity.
SHUT = -64.0
# Chosen on distilgpt2. The ridges are relative to x's mean square, which is 1.
_OFFSET_RIDGE, _WHITENING_RIDGE, _WHITENING_GAIN, _GATE = 0.02, 0.5, 10.0, 0.3
# A fit that gives little weight to other places is sharper at answers, and needs shutting further.
FIT_SHUT, FIT_ELSEWHERE, FIT_RIDGE, _CODE_SCALE, _FIT_GATE = -128.0, 5e-3, 3e-4, 5.0, 0.1


@torch.no_grad()
def fit_selectors(model: Any, rows: Sequence[Mapping[str, Any]], prose: Tensor) -> None:
    """Start each write afresh, with `A·x` a random code for each question and shut elsewhere.

    `A` and the norm before it are then finished, and must be left out of training.

    Args:
        model: A windowed retrofit. It still equals its base afterwards.
        rows: A few hundred with `input_ids` and `labels`, which here number the distinct questions
            from 0, each in the place of its answer. Only their last windows are read.
        prose: Ordinary text, `[N, T]`: a few thousand tokens.
    """
    sites = mix_sites(model)
    due, elsewhere, questions = _hidden_states(model, sites, rows, prose)
    for site in sites:
        norm, select = site.module.hidden_norm, site.module.select_proj
        x, other = norm(due[site.layer]).double(), norm(elsewhere[site.layer]).double()
        codes = _CODE_SCALE * torch.randn(int(questions.max()) + 1, select.out_features).to(x)
        moment = x.T @ x / len(x) + FIT_ELSEWHERE * other.T @ other / len(other)
        wanted = x.T @ codes[questions] / len(x) + FIT_ELSEWHERE * FIT_SHUT * other.mean(0)[:, None]
        moment.diagonal().add_(FIT_RIDGE)
        select.weight.copy_(torch.linalg.solve(moment, wanted).T)
        nn.init.zeros_(site.module.write_proj.weight)
        nn.init.constant_(site.module.gate.gate, _FIT_GATE)


@contextmanager
def aimed(model: Any, rows: Sequence[Mapping[str, Any]], prose: Tensor) -> Iterator[None]:
    """Start each write afresh, shut except at answers, and let `A` train in whitened coordinates.

    Afterwards `A` is a plain matrix again. The norm before it must not be trained meanwhile.

    Args:
        model: A windowed retrofit. It still equals its base when the block begins.
        rows: A few hundred with `input_ids` and `labels`. Only their last windows are read.
        prose: Ordinary text, `[N, T]`: a few thousand tokens.
    """
    sites = mix_sites(model)
    due, elsewhere, _ = _hidden_states(model, sites, rows, prose)
    with ExitStack() as undo:
        for site in sites:
            select = site.module.select_proj
            with torch.no_grad():
                norm = site.module.hidden_norm
                whitened = _Whitened(norm(due[site.layer]), norm(elsewhere[site.layer]))
                select.weight /= _WHITENING_GAIN
            nn.init.zeros_(site.module.write_proj.weight)
            nn.init.constant_(site.module.gate.gate, _GATE)
            parametrize.register_parametrization(select, "weight", whitened)
            undo.callback(parametrize.remove_parametrizations, select, "weight")
        yield


class _Whitened(nn.Module):
    """`A = V P + a`, where `a·x` is about 0 at answers and `SHUT` elsewhere, and P whitens x."""

    offset: Tensor
    whitening: Tensor

    def __init__(self, due: Tensor, elsewhere: Tensor) -> None:
        super().__init__()
        # The two kinds of place weigh the same, however rare answers are.
        moment = sum(x.double().T @ x.double() / len(x) for x in (due, elsewhere))
        eye = torch.eye(due.shape[1], dtype=torch.float64, device=due.device)
        offset = torch.linalg.solve(moment + _OFFSET_RIDGE * eye, SHUT * elsewhere.double().mean(0))
        whitening = _WHITENING_GAIN * torch.linalg.inv(moment / 2 + _WHITENING_RIDGE * eye)
        self.register_buffer("offset", offset.to(due.dtype))
        self.register_buffer("whitening", whitening.to(due.dtype))

    def forward(self, weight: Tensor) -> Tensor:
        return weight @ self.whitening + self.offset


def _hidden_states(
    model: Any, sites: list[Site], rows: Sequence[Mapping[str, Any]], prose: Tensor
) -> tuple[dict[int, Tensor], dict[int, Tensor], Tensor]:
    """By layer, the states `[N, D]` that predict a label, and the others; then those labels."""
    window = model.config.window
    stride, tokens, marks, given = window - window // 2, [], [], []
    for row in rows:
        ids, labels = torch.as_tensor(row["input_ids"])[:-1], torch.as_tensor(row["labels"])[1:]
        start = max(0, -((window - len(ids)) // stride)) * stride
        tokens.append(ids[start:])
        marks.append(labels[start:] != IGNORED)
        given.append(labels[start:][marks[-1]])
    if not any(mark.any() for mark in marks):
        raise ValueError("No row has a label in its last window, so there is nothing to aim at.")
    real = nn.utils.rnn.pad_sequence([torch.ones_like(mark) for mark in marks], batch_first=True)
    due = nn.utils.rnn.pad_sequence(marks, batch_first=True)
    padded = nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    seen, plain = (record(model, ids.to(model.device), sites).entering for ids in (padded, prose))
    return (
        {layer: states[due] for layer, states in seen.items()},
        {
            layer: torch.cat([states[real & ~due], plain[layer].flatten(0, 1)])
            for layer, states in seen.items()
        },
        torch.cat(given),
    )
