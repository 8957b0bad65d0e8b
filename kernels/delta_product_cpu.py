"""DeltaProduct on a CPU, with its own backward pass. Threads share out the `B * H` heads.

A head works on a tile of steps at a time, copied into buffers in which DeltaProduct is the plain
gated delta rule: a token's decay stands at its first step and its query at its last. Step j of the
tile is row j + 1; the rows on either side are steps that do nothing. With decay a,

    e = v − a Sᵀk,   u = β e,   S ← a S + k uᵀ,   o = Sᵀq.

The state is cut into strips of `LANES` columns, `[V / LANES, K, LANES]`. Columns do not interact,
so a strip stays in the L1 cache for a whole tile, and one pass over it both writes and reads it.

The backward pass starts each tile from a saved state. With G the gradient of the new S,

    du = Gᵀk,   w = −a β du,   dq = S do,   dk = G u + S_before w,   G_before = a G + k wᵀ.

Products that sum over columns come from running the same passes on Sᵀ and Gᵀ, so no state is stored
per step and no decay is divided by.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from hf_state.kernels.simd import fma, load, read, splat, store, total
from hf_state.kernels.threads import array, jit, spread

LANES = 16
TILE = 64
Array = np.ndarray


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        log_decay: Tensor,
        state: Tensor,
        erase: bool,
        grad_enabled: bool,
    ) -> tuple[Tensor, Tensor]:
        inputs = [x.contiguous() for x in (q, k, v, beta, log_decay.exp())]
        strips = _to_strips(state)
        tiles = -(-k.shape[1] // TILE) if grad_enabled and any(ctx.needs_input_grad) else 0
        saved = strips.new_empty(len(strips), tiles, *strips.shape[1:])
        out = v.new_empty(*q.shape[:3], v.shape[-1])
        arrays = tuple(map(array, inputs)), erase, array(strips), array(saved), array(out)
        spread(_forward, len(strips), k.shape[1] * strips.numel() // 4, *arrays)
        ctx.save_for_backward(saved, *inputs)
        ctx.erase = erase
        return out, _from_strips(strips, state.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
        saved, *inputs = ctx.saved_tensors
        strips = _to_strips(d_state)
        grads = [torch.empty_like(x) for x in inputs]
        arrays = array(strips), array(saved), array(d_out), tuple(map(array, grads))
        cycles = inputs[1].shape[1] * strips.numel()
        spread(_backward, len(strips), cycles, tuple(map(array, inputs)), ctx.erase, *arrays)
        return *grads, _from_strips(strips, d_state.shape), None, None


def _to_strips(state: Tensor) -> Tensor:
    """A copy of `[B, H, K, V]` as `[B * H, V / LANES, K, LANES]`, with K and V padded by zeros."""
    state = F.pad(state, (0, -state.shape[3] % LANES, 0, -state.shape[2] % LANES))
    strips = state.flatten(0, 1).unflatten(2, (-1, LANES)).transpose(1, 2)
    return strips.clone(memory_format=torch.contiguous_format)


def _from_strips(strips: Tensor, shape: torch.Size) -> Tensor:
    state = strips.transpose(1, 2).reshape(*shape[:2], strips.shape[2], -1)
    return state[..., : shape[2], : shape[3]].clone(memory_format=torch.contiguous_format)


@jit
def _forward(
    first: int, last: int, inputs: Any, erase: bool, states: Array, saved: Array, out: Array
) -> None:
    _, length, heads, _ = out.shape
    steps = inputs[1].shape[1]
    n, rows, width = steps // length, min(steps, TILE) + 2, states.shape[1] * LANES
    q, k = _zeros(rows, states.shape[2]), _zeros(rows, states.shape[2])
    v, e, u, o = _zeros(rows, width), _zeros(rows, width), _zeros(rows, width), _zeros(rows, width)
    gates = _zeros(rows, 2)
    for item in range(first, last):
        b, h, state = item // heads, item % heads, states[item]
        for begin in range(0, steps, TILE):
            count = min(TILE, steps - begin)
            if saved.size:
                _copy(state, 0, saved[item, begin // TILE], 0, state.size)
            _fill_tile(inputs, b, h, begin, count, q, k, v, gates)
            _run_tile(state, count, erase, q, k, v, gates, e, u, o)
            for step in range(begin + n - 1 - begin % n, begin + count, n):
                source = (step - begin + 1) * width
                _copy(o, source, out, _at(out, b, step // n, h), out.shape[3])


@jit
def _backward(
    first: int,
    last: int,
    inputs: Any,
    erase: bool,
    d_states: Array,
    saved: Array,
    d_out: Array,
    grads: Any,
) -> None:
    d_q, d_k, d_v, d_beta, d_log_decay = grads
    _, length, heads, values = d_out.shape
    steps, keys = d_k.shape[1], d_k.shape[3]
    n, rows = steps // length, min(steps, TILE) + 2
    height, width = d_states.shape[2], d_states.shape[1] * LANES
    q, k = _zeros(rows, height), _zeros(rows, height)
    dq, dk = _zeros(rows, height), _zeros(rows, height)
    v, e, u, o = _zeros(rows, width), _zeros(rows, width), _zeros(rows, width), _zeros(rows, width)
    do, du, w = _zeros(rows, width), _zeros(rows, width), _zeros(rows, width)
    gates = _zeros(rows, 2)
    state = np.empty(d_states.shape[1:], np.float32)
    state_t = np.empty((height // LANES, width, LANES), np.float32)
    grad_t = np.empty((height // LANES, width, LANES), np.float32)
    for item in range(first, last):
        b, h, grad = item // heads, item % heads, d_states[item]
        for tile in range(saved.shape[1] - 1, -1, -1):
            begin = tile * TILE
            count = min(TILE, steps - begin)
            _fill_tile(inputs, b, h, begin, count, q, k, v, gates)
            for step in range(begin + n - 1 - begin % n, begin + count, n):
                _copy(d_out, _at(d_out, b, step // n, h), do, (step - begin + 1) * width, values)
            _copy(saved[item, tile], 0, state, 0, state.size)
            _transpose(state, state_t)
            _transpose(grad, grad_t)
            _run_tile(state, count, erase, q, k, v, gates, e, u, o)
            # The gradient of a step's log decay is ⟨G_before, S_before⟩. That changes by
            # do·o − dv·v per step, and is taken afresh for each tile so that errors do not add up.
            overlap = _dot(grad, state, 0, state.size)
            _unrun_tile(grad, count, erase, q, k, gates, do, du, w)
            _sum_columns(state_t, grad_t, count, q, k, gates, u, do, w, dq, dk)

            for j in range(count, 0, -1):
                step, beta, row = begin + j - 1, gates[j, 1], j * width
                overlap += _dot(do, o, row, width) - beta * _dot(du, v, row, width)
                if gates[j, 0] == 0:  # a reset, across which not even a rounding error passes
                    overlap = np.float32(0)
                d_beta[b, step, h] = _dot(du, e, row, width)
                _copy(dk, j * height, d_k, _at(d_k, b, step, h), keys)
                for i in range(values):
                    store(d_v, _at(d_v, b, step, h) + i, beta * read(du, row + i))
                if step % n == 0:
                    d_log_decay[b, step // n, h] = overlap
                if step % n == n - 1:
                    _copy(dq, j * height, d_q, _at(d_q, b, step // n, h), keys)
                    _clear(do, j)


@jit
def _fill_tile(
    inputs: Any, b: int, h: int, begin: int, count: int, q: Array, k: Array, v: Array, gates: Array
) -> None:
    """Copy `count` steps of one head into the tile. `gates` holds each step's decay and β."""
    queries, keys, values, beta, decay = inputs
    n = keys.shape[1] // queries.shape[1]
    for j in range(1, count + 1):
        step = begin + j - 1
        token = step // n
        _copy(keys, _at(keys, b, step, h), k, j * k.shape[1], keys.shape[3])
        _copy(values, _at(values, b, step, h), v, j * v.shape[1], values.shape[3])
        if step % n == n - 1:
            _copy(queries, _at(queries, b, token, h), q, j * q.shape[1], keys.shape[3])
        else:
            _clear(q, j)
        gates[j, 0] = decay[b, token, h] if step % n == 0 else np.float32(1)
        gates[j, 1] = beta[b, step, h]
    gates[0, 0] = gates[count + 1, 0] = 1
    _clear(k, count + 1)


@jit
def _run_tile(
    state: Array,
    count: int,
    erase: bool,
    q: Array,
    k: Array,
    v: Array,
    gates: Array,
    e: Array,
    u: Array,
    o: Array,
) -> None:
    """Advance `state` over the tile, and fill `e`, `u` and `o`."""
    width = v.shape[1]
    for strip in range(len(state)):
        write = splat(0, LANES)
        for j in range(count + 1):
            recalled, out = _write_then_read(state, strip, j, gates[j, 0], k, write, k, q)
            at = j * width + strip * LANES
            store(o, at, out)
            error = load(v, at + width, LANES)
            if erase:
                error = error - splat(gates[j + 1, 0], LANES) * recalled
            write = splat(gates[j + 1, 1], LANES) * error
            store(e, at + width, error)
            store(u, at + width, write)


@jit
def _unrun_tile(
    grad: Array,
    count: int,
    erase: bool,
    q: Array,
    k: Array,
    gates: Array,
    do: Array,
    du: Array,
    w: Array,
) -> None:
    """Carry G back over the tile, and fill `du` and `w`."""
    width = do.shape[1]
    _clear(w, count + 1)
    for strip in range(len(grad)):
        for j in range(count, -1, -1):
            at = j * width + strip * LANES
            later, own = load(w, at + width, LANES), load(do, at, LANES)
            d_write = _unwrite_then_read(grad, strip, j, gates[j + 1, 0], k, later, q, own, k)
            store(du, at, d_write)
            if erase:
                store(w, at, splat(-gates[j, 0] * gates[j, 1], LANES) * d_write)


@jit
def _sum_columns(
    state_t: Array,
    grad_t: Array,
    count: int,
    q: Array,
    k: Array,
    gates: Array,
    u: Array,
    do: Array,
    w: Array,
    dq: Array,
    dk: Array,
) -> None:
    """Fill `dq` and `dk`, from Sᵀ at the tile's start and Gᵀ at its end."""
    height = k.shape[1]
    for strip in range(len(state_t)):
        for j in range(count + 1):
            at = j * height + strip * LANES
            key = load(k, at, LANES)
            d_key, d_query = _write_then_read(state_t, strip, j, gates[j, 0], u, key, w, do)
            store(dq, at, d_query)
            store(dk, at + height, d_key)
        for j in range(count, 0, -1):
            at = j * height + strip * LANES
            later, own = load(k, at + height, LANES), load(q, at, LANES)
            d_key = _unwrite_then_read(grad_t, strip, j, gates[j + 1, 0], w, later, do, own, u)
            store(dk, at, load(dk, at, LANES) + d_key)


@jit
def _write_then_read(
    m: Array, strip: int, j: int, decay: float, x: Array, lanes: Any, y: Array, z: Array
) -> Any:
    """On one strip, `M ← decay M + x[j] lanesᵀ`; then `Mᵀy[j + 1]` and `Mᵀz[j]`."""
    rows, scale = m.shape[1], splat(decay, LANES)
    by_y = by_z = splat(0, LANES)
    for i in range(rows):
        at, own = (strip * rows + i) * LANES, j * rows + i
        row = fma(splat(read(x, own), LANES), lanes, scale * load(m, at, LANES))
        store(m, at, row)
        by_y = fma(splat(read(y, own + rows), LANES), row, by_y)
        by_z = fma(splat(read(z, own), LANES), row, by_z)
    return by_y, by_z


@jit
def _unwrite_then_read(
    m: Array, strip: int, j: int, decay: float, x: Array, later: Any, y: Array, lanes: Any, z: Array
) -> Any:
    """On one strip, `M ← decay M + x[j + 1] laterᵀ + y[j] lanesᵀ`; then `Mᵀz[j]`."""
    rows, scale = m.shape[1], splat(decay, LANES)
    by_z = splat(0, LANES)
    for i in range(rows):
        at, own = (strip * rows + i) * LANES, j * rows + i
        row = fma(splat(read(x, own + rows), LANES), later, scale * load(m, at, LANES))
        row = fma(splat(read(y, own), LANES), lanes, row)
        store(m, at, row)
        by_z = fma(splat(read(z, own), LANES), row, by_z)
    return by_z


@jit
def _transpose(strips: Array, result: Array) -> None:
    for i in range(strips.shape[1]):
        for j in range(result.shape[1]):
            result[i // LANES, j, i % LANES] = strips[j // LANES, i, j % LANES]


@jit
def _dot(a: Array, b: Array, offset: int, count: int) -> float:
    lanes = splat(0, LANES)
    for i in range(offset, offset + count, LANES):
        lanes = fma(load(a, i, LANES), load(b, i, LANES), lanes)
    return total(lanes)


@jit
def _copy(source: Array, start: int, target: Array, offset: int, count: int) -> None:
    for i in range(count):
        store(target, offset + i, read(source, start + i))


@jit
def _clear(tile: Array, row: int) -> None:
    for i in range(tile.shape[1]):
        tile[row, i] = 0


@jit
def _zeros(rows: int, columns: int) -> Array:
    return np.zeros((rows, columns), np.float32)


@jit
def _at(x: Array, b: int, t: int, h: int) -> int:
    """The flat offset of `x[b, t, h, 0]`."""
    return ((b * x.shape[1] + t) * x.shape[2] + h) * x.shape[3]
