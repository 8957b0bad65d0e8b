"""The states of NFSM heads: reading them, and overwriting them in the middle of a text."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_state.lens.recording import mixing_modules
from hf_state.lens.subject import Subject
from hf_state.lens.trace import Trace
from hf_state.mixers.base import State
from hf_state.mixers.history import count_tokens
from hf_state.mixers.nfsm import NFSMMixer
from hf_state.retrofit.backbone import with_replaced

_DECISIVE = 2.0**20  # added to a logit


def machines(subject: Subject) -> dict[str, NFSMMixer]:
    modules = mixing_modules(subject).items()
    return {name: module for name, module in modules if isinstance(module, NFSMMixer)}


def head_states(trace: Trace) -> dict[str, Tensor]:
    """The state after each real token, `[N, H]`, for each NFSM and each pass through it."""
    mixers, recording, states = machines(trace.subject), trace.recording, {}
    for name, first_pass in trace.native.inputs.items():
        if (base := name.rpartition(":")[2]) not in mixers:
            continue
        # A graft skips memory tokens, and its state outlasts the window. A layer's does neither.
        grafted, start, rows = not base.startswith("layer"), None, []
        lead = recording.lead if grafted else 0
        for window in recording.tensors.get(f"{name} input", first_pass).split(recording.batch):
            state, heads = start, []
            for token in window[:, lead:].split(1, dim=1):
                state = mixers[base].advance(token, state)
                heads.append(state["heads"].argmax(-1))
                start = state if grafted and len(heads) == recording.stride else start
            rows.append(F.pad(torch.stack(heads, dim=1), (0, 0, lead, 0)))
        states[name] = trace.pick(torch.cat(rows))
    return states


@contextmanager
def overwritten(mixer: NFSMMixer, position: int, states: Mapping[int, int]) -> Iterator[None]:
    """The token at `position` sends each head in `states` to that state, from wherever it was."""
    forced = _Forced(mixer, position, states)
    methods, before = ("forward", "cross", "advance"), dict(vars(mixer))
    if "cross" in before:
        raise ValueError("This NFSM is being overwritten already; give all its heads in one call.")
    vars(mixer).update({name: getattr(forced, name) for name in methods})
    try:
        yield
    finally:
        for name in methods:
            del vars(mixer)[name]
        vars(mixer).update({name: before[name] for name in methods if name in before})


class _Forced:
    """The mixer with one more input channel, which marks the token and decides its tables.

    The count of tokens is part of the state, so it is right under any cutting, cache or window.
    """

    def __init__(self, mixer: NFSMMixer, position: int, states: Mapping[int, int]) -> None:
        tables = [mixer.bias.new_zeros(size, size) for size in mixer.sizes]
        for head, state in states.items():
            if not (0 <= head < len(tables) and 0 <= state < mixer.sizes[head]):
                raise ValueError(
                    f"There is no state {state} of head {head}; the heads have "
                    f"{list(mixer.sizes)} states, numbered from 0."
                )
            tables[head][:, state] = 1
        push = _DECISIVE * torch.cat([table.flatten() for table in tables]).float()

        def transition(features: Tensor) -> Tensor:
            return mixer.transition(features[..., :-1]) + (features[..., -1:] > 0) * push

        self.position, self.view = position, with_replaced(mixer, "transition", transition)
        if mixer.conv is not None:
            passing = F.pad(mixer.conv.weight.new_ones(1, 1), (mixer.conv.size - 1, 0))
            weight = nn.Parameter(torch.cat([mixer.conv.weight.detach(), passing]))
            self.view = with_replaced(self.view, "conv.weight", weight)

    def forward(
        self,
        x: Tensor,
        state: State | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        if state and "count" not in state:
            raise ValueError("This cache was filled before the overwrite began; start a new one.")
        counts = self._counts(x, state, mask, reset)
        y, state = self.view.forward(self._marked(x, counts), state, mask=mask, reset=reset)
        return y, {**state, "count": counts[:, -1]}

    def advance(self, x: Tensor, state: State | None = None, **options: Any) -> State:
        return self.forward(x, state, **options)[1]

    def cross(self, x: Tensor, prefix: Tensor, *, mask: Tensor | None = None) -> Tensor:
        counts = self._counts(x, None, mask, None)
        return self.view.cross(self._marked(x, counts), self._marked(prefix, counts), mask=mask)

    def _counts(
        self, x: Tensor, state: State | None, mask: Tensor | None, reset: Tensor | None
    ) -> Tensor:
        count = state["count"] if state else x.new_zeros(len(x), dtype=torch.long)
        return count_tokens(count, x.shape[1], mask, reset)

    def _marked(self, x: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([x, (counts == self.position + 1)[..., None].to(x.dtype)], dim=-1)
