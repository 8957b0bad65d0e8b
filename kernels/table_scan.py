"""The table scan, which runs finite-state machines over a sequence, and its adjoint."""

import torch
from torch import Tensor

from hf_state.kernels.dispatch import choose_backend, require, require_integers, require_rank

BACKENDS = ("reference", "cpu", "triton")


def table_scan(tables: Tensor, start: Tensor, *, backend: str | None = None) -> Tensor:
    """The states `s_t = τ_t(s_{t-1})` of H machines with K states each.

    Integer `tables [B, T, H, K]` and `start [B, H]` give `[B, T, H]` in the dtype of `tables`.
    """
    backend = choose_backend(backend, tables.device, offered=BACKENDS, otherwise="reference")
    _check_tables(tables)
    batch, _, heads, size = tables.shape
    require("start", start, "[B, H]", (batch, heads), tables.device)
    _check_states("start", start, size)
    if tables.numel() == 0:
        return tables.new_empty(tables.shape[:3])
    if backend == "cpu":
        from hf_state.kernels import table_scan_cpu

        return table_scan_cpu.scan(tables, start)
    if backend == "triton":
        from hf_state.kernels import table_scan_triton

        return table_scan_triton.scan(tables, start)
    return _reference_scan(tables, start)


def table_scan_adjoint(tables: Tensor, grads: Tensor, *, backend: str | None = None) -> Tensor:
    """`λ_t[s] = g_t[s] + λ_{t+1}[τ_{t+1}(s)]`: all the gradient that follows being in state s at t.

    Integer `tables` and floating `grads`, both `[B, T, H, K]`, give float32 `[B, T, H, K]`.
    """
    backend = choose_backend(backend, tables.device, offered=BACKENDS, otherwise="reference")
    _check_tables(tables)
    require("grads", grads, "[B, T, H, K]", tables.shape, tables.device)
    if not grads.is_floating_point():
        raise ValueError(f"`grads` must hold floats, not {grads.dtype}.")
    grads = grads.detach().float()
    if tables.numel() == 0:
        return torch.empty_like(grads)
    if backend == "cpu":
        from hf_state.kernels import table_scan_cpu

        return table_scan_cpu.adjoint(tables, grads)
    if backend == "triton":
        from hf_state.kernels import table_scan_triton

        return table_scan_triton.adjoint(tables, grads)
    return _reference_adjoint(tables, grads)


def _reference_scan(tables: Tensor, start: Tensor) -> Tensor:
    state, states = start.long()[..., None], []
    for table in tables.unbind(1):
        state = table.long().gather(-1, state)
        states.append(state[..., 0])
    return torch.stack(states, dim=1).to(tables.dtype)


def _reference_adjoint(tables: Tensor, grads: Tensor) -> Tensor:
    adjoint = grads.clone()
    for t in reversed(range(tables.shape[1] - 1)):
        adjoint[:, t] += adjoint[:, t + 1].gather(-1, tables[:, t + 1].long())
    return adjoint


def _check_tables(tables: Tensor) -> None:
    require_rank("tables", tables, "[B, T, H, K]")
    require_integers("tables", tables)
    size = tables.shape[-1]
    if size - 1 > torch.iinfo(tables.dtype).max:
        raise ValueError(f"{tables.dtype} cannot number {size} states; use wider `tables`.")
    _check_states("tables", tables, size)


def _check_states(name: str, states: Tensor, size: int) -> None:
    require_integers(name, states)
    if states.numel() == 0:
        return
    if states.dtype == torch.uint8:
        extremes = [] if size >= 256 else [int(states.max())]
    else:
        # torch has no reductions for the wider unsigned types.
        signed = states if states.dtype.is_signed else states.long()
        extremes = torch.stack(signed.aminmax()).tolist()
    for state in extremes:
        if not 0 <= state < size:
            raise ValueError(f"`{name}` holds {state}, but states run from 0 to {size - 1}.")
