"""The neural finite-state machine (Brandoit et al., arXiv 2609.32447)."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_state.kernels.row_walk import row_walk
from hf_state.kernels.table_scan import table_scan, table_scan_adjoint
from hf_state.mixers.base import Mixer, MixerSpec, State, in_pieces, initialise, where_rows
from hf_state.mixers.convolution import ShortConvolution

MAX_STATES = 256  # a table entry is one byte
LOGITS_AT_ONCE = 2**22  # 16 MiB of float32, whatever the length


@dataclass(frozen=True, kw_only=True)
class NFSM(MixerSpec, kind="nfsm"):
    """Heads that each run a finite-state machine, with tables chosen by the input.

    Args:
        num_heads: Number of machines.
        num_states: States of every head, or of each, from 2 to 256.
        head_dim: Width of a state's value vector.
        conv_size: Taps of a causal convolution before the tables; 0 for none.
        identity_bias: Initial logit of staying in the same state, for every head or for each.
        gumbel_noise: Scale of the noise added to the logits in training.
    """

    num_heads: int = 8
    num_states: int | tuple[int, ...] = 8
    head_dim: int = 16
    conv_size: int = 0
    identity_bias: float | tuple[float, ...] = 2.0
    gumbel_noise: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "num_heads", "head_dim")
        self.require_at_least(0, "conv_size", "gumbel_noise")
        for name in ("num_states", "identity_bias"):
            if (count := len(self.per_head(name))) != self.num_heads:
                raise ValueError(f"NFSM.{name} has {count} entries for {self.num_heads} heads.")
        if not all(2 <= size <= MAX_STATES for size in self.per_head("num_states")):
            raise ValueError(f"NFSM.num_states must be 2 to {MAX_STATES}, not {self.num_states}.")

    def per_head(self, name: str) -> tuple[Any, ...]:
        value = getattr(self, name)
        return value if isinstance(value, tuple) else (value,) * self.num_heads

    def build(self, hidden_size: int) -> "NFSMMixer":
        return NFSMMixer(hidden_size, self)


class NFSMMixer(Mixer):
    """`s_t = argmax θ_t[s_{t-1}, :]` in each head, read out through the value vector of `s_t`.

    The logits θ are laid out (head, from, to), with no padding between heads of unequal size. The
    state is `heads [B, H, K]`, one-hot so that gradients can cross a cut, and the convolution's
    `tail`. K is the size of the largest head.
    """

    def __init__(self, hidden_size: int, spec: NFSM) -> None:
        super().__init__()
        self.spec = spec
        self.sizes: tuple[int, ...] = spec.per_head("num_states")
        self.conv = ShortConvolution(hidden_size, spec.conv_size) if spec.conv_size else None
        self.transition = nn.Linear(hidden_size, sum(k * k for k in self.sizes), bias=False)
        self.bias = nn.Parameter(torch.empty(self.transition.out_features))
        self.values = nn.Parameter(torch.empty(spec.num_heads, max(self.sizes), spec.head_dim))
        self.out_proj = nn.Linear(spec.num_heads * spec.head_dim, hidden_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        biases = zip(self.sizes, self.spec.per_head("identity_bias"), strict=True)
        initialise(self.bias, torch.cat([stay * torch.eye(k).flatten() for k, stay in biases]))
        nn.init.normal_(self.values)

    def forward(
        self,
        x: Tensor,
        state: State | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        state = state or self._initial(x)
        if self._can_walk(x):
            run, per_token = self._walk, max(x.shape[-1], self.values.shape[:2].numel())
        else:
            run, per_token = self._scan, len(self.bias)
        return in_pieces(run, max(1, LOGITS_AT_ONCE // (len(x) * per_token)), x, state, mask, reset)

    def advance(
        self, x: Tensor, state: State | None = None, *, mask: Tensor | None = None
    ) -> State:
        if not self._can_walk(x):
            return super().advance(x, state, mask=mask)
        return self._walk_states(x, state or self._initial(x), mask, None)[1]

    def cross(self, x: Tensor, prefix: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """The own step's derivative is the straight-through one of training; the past has none."""
        start = x.new_zeros(len(x), len(self.sizes), dtype=torch.long)

        def run(pair: Tensor, state: State, mask: Tensor | None, _: Any) -> tuple[Tensor, State]:
            own, past = pair.unbind(-1)
            states = table_scan(self._tables(self.logits(past), mask, None), state["last"]).long()
            rows = self.rows(self.logits(own), _previous(states, state["last"]))
            soft = rows.softmax(-1)
            chosen = self._one_hot(rows.argmax(-1)) + (soft - soft.detach())
            return self._read(chosen, x.dtype), {"last": states[:, -1]}

        if self.conv is not None:
            x = F.silu(self.conv.cross(x, prefix, mask=mask))
            prefix = F.silu(self.conv(prefix, mask=mask)[0])
        length = max(1, LOGITS_AT_ONCE // (len(x) * len(self.bias)))
        pairs = torch.stack([x, prefix.detach()], dim=-1)
        return in_pieces(run, length, pairs, {"last": start}, mask, None)[0]

    def features(
        self, x: Tensor, state: State, mask: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """What the logits are computed from, and the convolution's part of the next state."""
        if self.conv is None:
            return x, {}
        x, tail = self.conv(x, state.get("tail"), mask=mask, reset=reset)
        return F.silu(x), {"tail": tail}

    def logits(self, features: Tensor) -> Tensor:
        """θ, in float32: `[B, T, Σ K_h²]`."""
        logits = self.transition(features).float() + self.bias
        if self.training and self.spec.gumbel_noise:
            return logits - self.spec.gumbel_noise * torch.empty_like(logits).exponential_().log()
        return logits

    def rows(self, logits: Tensor, previous: Tensor) -> Tensor:
        """`θ[h, previous[h], :]`: `[B, T, H, K]`, and -inf for states that a head lacks."""
        sizes = previous.new_tensor(self.sizes)
        to = torch.arange(max(self.sizes), device=logits.device)
        tokens = torch.arange(0, logits.numel(), logits.shape[-1], device=logits.device)
        first = tokens.view(*logits.shape[:-1], 1) + (sizes**2).cumsum(0) - sizes**2
        index = (first + previous * sizes)[..., None] + to.minimum(sizes[:, None] - 1)
        # Unlike `gather`, `index_select` does not keep all the logits for the backward pass.
        rows = logits.flatten().index_select(0, index.flatten()).view(index.shape)
        return rows.masked_fill(to >= sizes[:, None], -torch.inf)

    def _tables(self, logits: Tensor, mask: Tensor | None, reset: Tensor | None) -> Tensor:
        """τ: `[B, T, H, K]`. Padding is the identity, and a reset sends all where state 0 goes."""
        width = max(self.sizes)
        runs = [(len(list(heads)), size) for size, heads in groupby(self.sizes)]
        parts = logits.detach().split([count * size * size for count, size in runs], dim=-1)
        tables = torch.cat(
            [
                F.pad(part.unflatten(-1, (count, size, size)).argmax(-1).byte(), (0, width - size))
                for part, (count, size) in zip(parts, runs, strict=True)
            ],
            dim=2,
        )
        if reset is not None:
            tables = where_rows(reset, tables[..., :1], tables)
        if mask is not None:
            tables = where_rows(mask, tables, torch.arange(width, device=mask.device).byte())
        return tables

    def _scan(
        self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        features, carried = self.features(x, state, mask, reset)
        logits, start = self.logits(features), state["heads"].argmax(-1)
        tables = self._tables(logits, mask, reset)
        states = table_scan(tables, start).long()
        heads = self._one_hot(states)
        if torch.is_grad_enabled():
            previous = _previous(states, start)
            if reset is not None:
                previous = previous * ~reset[..., None]
            soft = self.rows(logits, previous).softmax(-1)
            if mask is not None:
                soft = soft * mask[..., None, None]
            heads = _StraightThrough.apply(heads, soft, state["heads"], tables)
        return self._read(heads, x.dtype), {"heads": heads[:, -1].clone(), **carried}

    def _can_walk(self, x: Tensor) -> bool:
        """Whether reading `transition.weight` gives what calling `transition` would."""
        return (
            not torch.is_grad_enabled()
            and not (self.training and self.spec.gumbel_noise)
            and x.is_cpu
            and x.dtype == self.bias.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and type(self.transition) is nn.Linear
            and not (self.transition._forward_hooks or self.transition._forward_pre_hooks)
            and self.transition.weight.is_cpu
        )

    def _walk(
        self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        states, state = self._walk_states(x, state, mask, reset)
        first = torch.arange(len(self.sizes)) * max(self.sizes)
        values = F.embedding(first + states, self.values.flatten(0, 1))
        return self.out_proj(values.flatten(2)), state

    def _walk_states(
        self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        """Without gradients only the row of the current state matters: 1/K of the logits."""
        features, carried = self.features(x, state, mask, reset)
        weight, start = self.transition.weight, state["heads"].argmax(-1)
        states = row_walk(features, weight, self.bias, self.sizes, start, mask=mask, reset=reset)
        return states, {"heads": self._one_hot(states[:, -1]), **carried}

    def _read(self, heads: Tensor, dtype: torch.dtype) -> Tensor:
        values = torch.einsum("bthk,hkv->bthv", heads.to(dtype), self.values.to(dtype))
        return self.out_proj(values.flatten(2))

    def _initial(self, x: Tensor) -> State:
        return {"heads": self._one_hot(x.new_zeros(len(x), len(self.sizes), dtype=torch.long))}

    def _one_hot(self, states: Tensor) -> Tensor:
        return (states[..., None] == torch.arange(max(self.sizes), device=states.device)).float()


def _previous(states: Tensor, start: Tensor) -> Tensor:
    return torch.cat([start[:, None], states[:, :-1]], dim=1)


class _StraightThrough(torch.autograd.Function):
    """Passes the one-hot states on, and hands the adjoint λ to the soft rows and to the start."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, soft: Tensor, start: Tensor, tables: Tensor) -> Tensor:
        ctx.save_for_backward(tables)
        return heads

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[None, Tensor, Tensor, None]:
        (tables,) = ctx.saved_tensors
        adjoint = table_scan_adjoint(tables, grads)
        return None, adjoint, adjoint[:, 0].gather(-1, tables[:, 0].long()), None
