"""The row walk on a CPU. Threads share out the `B * H` machines."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from hf_state.kernels.simd import fma, load, read, splat, total
from hf_state.kernels.threads import array, jit, spread

LANES = 16
# One head takes this many steps before the next has its turn, so that its weights stay in cache
# from step to step, and the inputs from head to head.
TILE = 128
_ABSENT = np.empty((0, 0), dtype=np.bool_)


def walk(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    sizes: tuple[int, ...],
    start: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
) -> Tensor:
    batch, length, _ = x.shape
    states = np.empty((batch, length, len(sizes)), dtype=np.int64)
    flags = [_ABSENT if flag is None else array(flag) for flag in (mask, reset)]
    arrays = array(x), array(weight), array(bias), _layout(sizes), array(start), *flags, states
    spread(_walk, start.numel(), x.numel() * sum(sizes) // 8, *arrays)
    return torch.from_numpy(states)


@lru_cache
def _layout(sizes: tuple[int, ...]) -> np.ndarray:
    """Each head's size and first row."""
    size = np.array(sizes, dtype=np.int64)
    return np.stack([size, np.cumsum(size**2) - size**2])


@jit
def _walk(
    first: int,
    last: int,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    layout: np.ndarray,
    start: np.ndarray,
    mask: np.ndarray,
    reset: np.ndarray,
    states: np.ndarray,
) -> None:
    _, length, width = x.shape
    heads, whole = layout.shape[1], width - width % LANES
    for b in range(first // heads, (last - 1) // heads + 1):
        for begin in range(0, length, TILE):
            for h in range(max(first - b * heads, 0), min(last - b * heads, heads)):
                size = layout[0, h]
                state = start[b, h] if begin == 0 else states[b, begin - 1, h]
                for t in range(begin, min(begin + TILE, length)):
                    if mask.size and not mask[b, t]:
                        states[b, t, h] = state
                        continue
                    if reset.size and reset[b, t]:
                        state = 0
                    row, token = layout[1, h] + state * size, (b * length + t) * width
                    best, state = np.float32(-np.inf), 0
                    # Four logits at a time share each load of x. Past the end, the last repeats.
                    for to in range(0, size, 4):
                        r0, r1 = row + to, row + min(to + 1, size - 1)
                        r2, r3 = row + min(to + 2, size - 1), row + min(to + 3, size - 1)
                        v0 = v1 = v2 = v3 = splat(0, LANES)
                        for d in range(0, whole, LANES):
                            inputs = load(x, token + d, LANES)
                            v0 = fma(inputs, load(weight, r0 * width + d, LANES), v0)
                            v1 = fma(inputs, load(weight, r1 * width + d, LANES), v1)
                            v2 = fma(inputs, load(weight, r2 * width + d, LANES), v2)
                            v3 = fma(inputs, load(weight, r3 * width + d, LANES), v3)
                        for r, lanes in ((r0, v0), (r1, v1), (r2, v2), (r3, v3)):
                            logit = total(lanes) + read(bias, r)
                            for d in range(whole, width):
                                logit += read(x, token + d) * read(weight, r * width + d)
                            # As in torch.argmax, the first NaN beats every number.
                            better = (not logit <= best) & (best == best)
                            state = r - row if better else state
                            best = logit if better else best
                    states[b, t, h] = state
