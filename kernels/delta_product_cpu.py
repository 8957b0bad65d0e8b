"""DeltaProduct on a CPU, with its own backward pass. Threads share out the `B * H` heads.

A head works on a tile of steps at a time, copied into buffers in which DeltaProduct is the plain
gated delta rule: a token's decay stands at its first step and its query at its last. The steps are
rows 1 to `count`, and the rows on either side are steps that do nothing. With decay a,

    e = v − a Sᵀk,   u = β e,   S ← a S + k uᵀ,   o = Sᵀq.

Only e is saved for the backward pass. With G the gradient of the new S,

    du = Gᵀk,   w = −a β du,   G_before = a G + k wᵀ,   dk = G u + S_before w,   dq = S do.

G does not depend on S, so one sweep back in time carries G and Gᵀ, and one sweep forward rebuilds
Sᵀ from u. No state is stored per step, and no update is undone.
"""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_state.kernels import strips
from hf_state.kernels.simd import load, splat, store
from hf_state.kernels.strips import LANES, dot
from hf_state.kernels.threads import array, empty, jit, spread

TILE = 64
Array = np.ndarray
Span = tuple[int, int, int, int, int]  # b, h, the first step, `count`, and the steps in all


def run(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor, erase: bool
) -> tuple[Tensor, Tensor]:
    inputs = q, k, v, beta, log_decay, state
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _Recurrence.apply(erase, *(x.contiguous() for x in inputs))
    return _run(inputs, erase, v.new_empty(0, 0, 0, 0))


def _run(inputs: tuple[Tensor, ...], erase: bool, errors: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, _, _, state = inputs
    out, last = empty((*q.shape[:3], v.shape[3])), empty(state.shape)
    arrays = map(array, (*inputs, out, last, errors))
    spread(_forward, len(q) * q.shape[2], k.shape[1] * state.numel() // 4, erase, *arrays)
    return out, last


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, erase: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        errors = empty(inputs[2].shape)
        results = _run(inputs, erase, errors)
        ctx.erase = erase
        ctx.save_for_backward(*inputs, errors)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, state, errors = ctx.saved_tensors
        grads = [empty(x.shape) for x in (*inputs, state)]
        arrays = map(array, (*inputs, errors, state.mT, d_out, d_last, d_last.mT, *grads))
        cycles = errors.shape[1] * state.numel()
        spread(_backward, len(state) * state.shape[1], cycles, ctx.erase, *arrays)
        return None, *grads


@jit
def _forward(first: int, last: int, erase: bool, *arrays: Array) -> None:
    queries, keys, values, betas, log_decays, initial, outs, final, errors = arrays
    _, steps, heads, _ = keys.shape
    q, k, v, e, o = _tile(keys), _tile(keys), _tile(values), _tile(values), _tile(values)
    decay, beta, width = np.empty(len(k)), np.empty(len(k)), v.shape[1]
    for item in range(first, last):
        state = strips.cut(initial, item)
        for begin in range(0, steps, TILE):
            count = min(TILE, steps - begin)
            span = item // heads, item % heads, begin, count, steps
            _fill_gates(log_decays, betas, span, decay, beta)
            _fill(queries, span, q)
            _fill(keys, span, k)
            _fill(values, span, v)
            for strip in range(len(state)):
                u, scale = splat(0.0, LANES), 1.0
                for j in range(count + 1):
                    at = j * width + strip * LANES
                    scale, recalled, out = strips.write_once_read_twice(
                        state, strip, scale * decay[j], j, k, u, k, q
                    )
                    error = load(v, at + width, LANES)
                    if erase:
                        error = error - splat(decay[j + 1], LANES) * recalled
                    u = splat(beta[j + 1], LANES) * error
                    store(o, at, out)
                    store(e, at + width, error)
                strips.rescale(state, strip, scale)
            _drain(o, span, outs)
            if errors.size:
                _drain(e, span, errors)
        strips.join(state, final, item)


@jit
def _backward(first: int, last: int, erase: bool, *arrays: Array) -> None:
    queries, keys, values, betas, log_decays, errors, initial_t, d_outs, d_final = arrays[:9]
    d_final_t, d_queries, d_keys, d_values, d_betas, d_log_decays, d_initial = arrays[9:]
    _, steps, heads, _ = keys.shape
    q, k, dq, dk = _tile(keys), _tile(keys), _tile(keys), _tile(keys)
    v, u, w, do, dv = _tile(values), _tile(values), _tile(values), _tile(values), _tile(values)
    decay, beta, v_dv = np.empty(len(k)), np.empty(len(k)), np.empty(steps)
    n, tiles, height, width = steps // queries.shape[1], -(-steps // TILE), k.shape[1], v.shape[1]
    size = height * values.shape[3]
    tile_grads = np.empty((tiles, size), np.float32)
    for item in range(first, last):
        b, h = item // heads, item % heads
        grad, grad_t = strips.cut(d_final, item), strips.cut(d_final_t, item)
        for tile in range(tiles - 1, -1, -1):
            begin, count = tile * TILE, min(TILE, steps - tile * TILE)
            span = b, h, begin, count, steps
            _fill_gates(log_decays, betas, span, decay, beta)
            _fill(queries, span, q)
            _fill(keys, span, k)
            _fill(values, span, v)
            _fill(errors, span, u)
            _fill(d_outs, span, do)
            _carry_grad(grad, count, erase, decay, beta, q, k, do, dv, w)
            for j in range(1, count + 1):  # `dv` holds du and `u` holds e, until β scales them
                d_betas[b, begin + j - 1, h] = dot(dv, u, j * width, width)
                _scale_row(dv, j, beta[j])
                _scale_row(u, j, beta[j])
                v_dv[begin + j - 1] = dot(v, dv, j * width, width)
            _carry_grad_t(grad_t, count, decay, q, k, do, u, w, dk)
            strips.copy(grad_t, 0, tile_grads, tile * size, size)
            _drain(dv, span, d_values)
            _drain(dk, span, d_keys)
        strips.join(grad, d_initial, item)

        state_t = strips.cut(initial_t, item)
        for tile in range(tiles):
            begin, count = tile * TILE, min(TILE, steps - tile * TILE)
            span = b, h, begin, count, steps
            _fill_gates(log_decays, betas, span, decay, beta)
            _fill(queries, span, q)
            _fill(keys, span, k)
            _fill(errors, span, u)
            _fill(d_outs, span, do)
            _fill(d_values, span, w)
            _fill(d_keys, span, dk)
            for j in range(1, count + 1):
                _scale_row(u, j, beta[j])
                _scale_row(w, j, -decay[j] * erase)
            # The gradient of a step's log decay is ⟨G_before, S_before⟩. It changes by v·dv − q·dq
            # per step, and is taken afresh for each tile so that rounding errors do not add up.
            overlap = dot(state_t, tile_grads[tile], 0, size)
            _carry_state_t(state_t, count, decay, k, do, u, w, dq, dk)
            for j in range(1, count + 1):
                step = begin + j - 1
                if decay[j] == 0:  # a reset, across which not even a rounding error passes
                    overlap = 0.0
                if step % n == 0:
                    d_log_decays[b, step // n, h] = overlap
                overlap += v_dv[step] - dot(q, dq, j * height, height)
            _drain(dq, span, d_queries)
            _drain(dk, span, d_keys)


@register_jitable
def _carry_grad(m: Array, count: int, erase: bool, *tiles: Array) -> None:
    """Carry G back over a tile, and fill du and w."""
    decay, beta, q, k, do, du, w = tiles
    for strip in range(len(m)):
        later, scale = splat(0.0, LANES), 1.0
        store(w, (count + 1) * w.shape[1] + strip * LANES, later)
        for j in range(count, -1, -1):
            at = j * w.shape[1] + strip * LANES
            scale, d_write = strips.write_twice_read_once(
                m, strip, scale * decay[j + 1], j, k, later, q, load(do, at, LANES), k
            )
            later = splat(-decay[j] * beta[j] * erase, LANES) * d_write
            store(du, at, d_write)
            store(w, at, later)
        strips.rescale(m, strip, scale)


@register_jitable
def _carry_grad_t(m: Array, count: int, *tiles: Array) -> None:
    """Carry Gᵀ back over a tile, and set dk to G u."""
    decay, q, k, do, u, w, dk = tiles
    for strip in range(len(m)):
        scale = 1.0
        for j in range(count, -1, -1):
            at = j * k.shape[1] + strip * LANES
            later, query = load(k, at + k.shape[1], LANES), load(q, at, LANES)
            scale, d_key = strips.write_twice_read_once(
                m, strip, scale * decay[j + 1], j, w, later, do, query, u
            )
            store(dk, at, d_key)
        strips.rescale(m, strip, scale)


@register_jitable
def _carry_state_t(m: Array, count: int, *tiles: Array) -> None:
    """Carry Sᵀ forward over a tile, fill dq, and add S_before w to dk."""
    decay, k, do, u, w, dq, dk = tiles
    for strip in range(len(m)):
        scale = 1.0
        for j in range(count + 1):
            at = j * k.shape[1] + strip * LANES
            scale, d_key, d_query = strips.write_once_read_twice(
                m, strip, scale * decay[j], j, u, load(k, at, LANES), w, do
            )
            store(dq, at, d_query)
            store(dk, at + k.shape[1], load(dk, at + k.shape[1], LANES) + d_key)
        strips.rescale(m, strip, scale)


@register_jitable
def _tile(x: Array) -> Array:
    return np.zeros((min(x.shape[1], TILE) + 2, LANES * -(-x.shape[3] // LANES)), np.float32)


@register_jitable
def _fill_gates(log_decays: Array, betas: Array, span: Span, decay: Array, beta: Array) -> None:
    b, h, begin, count, steps = span
    n = steps // log_decays.shape[1]
    for j in range(count + 2):
        step, real = begin + j - 1, 1 <= j <= count
        decay[j] = math.exp(log_decays[b, step // n, h]) if real and step % n == 0 else 1.0
        beta[j] = betas[b, step, h] if real else 0.0


@register_jitable
def _fill(x: Array, span: Span, tile: Array) -> None:
    """Copy in a span of `x`. One row per token goes to the token's last step, among zeros."""
    j, n, at, stride = _rows(x, span)
    for i in range(0, (span[3] + 2) * tile.shape[1], LANES):
        store(tile, i, splat(0.0, LANES))
    for row in range(j, span[3] + 1, n):
        strips.copy(x, at, tile, row * tile.shape[1], x.shape[3])
        at += stride


@register_jitable
def _drain(tile: Array, span: Span, x: Array) -> None:
    """The inverse of `_fill`."""
    j, n, at, stride = _rows(x, span)
    for row in range(j, span[3] + 1, n):
        strips.copy(tile, row * tile.shape[1], x, at, x.shape[3])
        at += stride


@register_jitable
def _rows(x: Array, span: Span) -> tuple[int, int, int, int]:
    """The first row of the tile that `x` fills and the stride there; then both in flat `x`."""
    b, h, begin, _, steps = span
    _, length, heads, width = x.shape
    n = steps // length
    return n - begin % n, n, ((b * length + begin // n) * heads + h) * width, heads * width


@register_jitable
def _scale_row(tile: Array, j: int, factor: float) -> None:
    for at in range(j * tile.shape[1], (j + 1) * tile.shape[1], LANES):
        store(tile, at, splat(factor, LANES) * load(tile, at, LANES))
