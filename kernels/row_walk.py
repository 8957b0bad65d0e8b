"""An NFSM's states without its tables: each head computes only the row of the state it is in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_state.kernels.dispatch import (
    choose_backend,
    require,
    require_dtype,
    require_integers,
    require_rank,
)

BACKENDS = ("reference", "cpu")


def row_walk(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    sizes: Sequence[int],
    start: Tensor,
    *,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The int64 states `[B, T, H]` of `s_t = argmax θ_t[h, s_{t-1}, :]`, with `θ_t = W x_t + b`.

    `x [B, T, D]`, `weight [ΣK², D]` and `bias [ΣK²]` are float32, with rows laid out (head, from,
    to) for heads of `sizes` states. `start` is `[B, H]`. Where `mask [B, T]` is False the state is
    kept; elsewhere, where `reset [B, T]` is True, the step is from state 0. Ties go to the first
    maximum. There is no gradient.
    """
    backend = choose_backend(backend, x.device, offered=BACKENDS, otherwise="reference")
    sizes = tuple(sizes)
    if not sizes or min(sizes) < 1:
        raise ValueError(f"`sizes` must give each head at least one state, not {sizes}.")
    require_rank("x", x, "[B, T, D]")
    batch, length, width = x.shape
    rows, device = sum(size * size for size in sizes), x.device
    require("weight", weight, "[ΣK², D]", (rows, width), device)
    require("bias", bias, "[ΣK²]", (rows,), device)
    require("start", start, "[B, H]", (batch, len(sizes)), device)
    require_integers("start", start)
    for name, floats in (("x", x), ("weight", weight), ("bias", bias)):
        require_dtype(name, floats, torch.float32)
    for name, flags in (("mask", mask), ("reset", reset)):
        require(name, flags, "[B, T]", (batch, length), device)
        require_dtype(name, flags, torch.bool)
    for size, states in zip(sizes, start.T.tolist(), strict=True):
        for state in (min(states, default=0), max(states, default=0)):
            if not 0 <= state < size:
                raise ValueError(f"`start` holds {state}, but states run from 0 to {size - 1}.")
    if batch * length == 0:
        return start.new_empty(batch, length, len(sizes), dtype=torch.int64)
    if backend == "cpu":
        from hf_state.kernels import row_walk_cpu

        return row_walk_cpu.walk(x, weight, bias, sizes, start.long(), mask, reset)
    return _reference(x, weight, bias, sizes, start.long(), mask, reset)


@torch.no_grad()
def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    sizes: tuple[int, ...],
    start: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
) -> Tensor:
    states = start.new_empty(*x.shape[:2], len(sizes))
    areas = [size * size for size in sizes]
    for h, (w, b) in enumerate(zip(weight.split(areas), bias.split(areas), strict=True)):
        w, b = w.unflatten(0, (sizes[h], -1)), b.unflatten(0, (sizes[h], -1))
        state = start[:, h]
        for t in range(x.shape[1]):
            source = state if reset is None else state * ~reset[:, t]
            target = ((w[source] * x[:, t, None]).sum(-1) + b[source]).argmax(-1)
            state = target if mask is None else torch.where(mask[:, t], target, state)
            states[:, t, h] = state
    return states
