"""Packed documents run as rows of their own, so that no backbone can let one leak into another."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_state.mixers.history import count_tokens
from hf_state.retrofit.driver import Depths

MOST_GROUPS = 5


class Unpacking:
    """Moves tensors between packed rows `[B, T, ...]` and one right-padded row per document."""

    def __init__(self, reset: Tensor, real: Tensor) -> None:
        start = reset.new_zeros(len(reset), dtype=torch.long)
        position = count_tokens(start, reset.shape[1], real, reset & real) - 1
        opens = (real & (position == 0)).flatten()
        self.real = real
        self.document = (opens.cumsum(dim=0) - 1).clamp(min=0).view_as(reset)
        self.position = position.clamp(min=0)

    def unpack(self, x: Tensor) -> Tensor:
        rows = x.new_zeros(int(self.document.max()) + 1, int(self.position.max()) + 1, *x.shape[2:])
        return rows.index_put((self.document[self.real], self.position[self.real]), x[self.real])

    def pack(self, x: Tensor) -> Tensor:
        return x[self.document, self.position]


def run_unpacked(
    run: Callable[[Unpacking], Depths], reset: Tensor, mask: Tensor | None, most_groups: int
) -> Depths:
    """`run` on groups of documents, each about half as long as those of the group before.

    Packing fills the gaps beside long documents with many short ones. In one group, each of those
    would cost as much as the longest.
    """
    every = Unpacking(reset, torch.ones_like(reset) if mask is None else mask)
    lengths = every.document[every.real].bincount()
    groups = (lengths.max() / lengths).log2().long().clamp(max=most_groups - 1)
    states: Depths = {}
    for group in groups.unique():
        some = Unpacking(reset, every.real & (groups[every.document] == group))
        for key, rows in run(some).items():
            packed = some.pack(rows)
            states[key] = packed.where(some.real[..., None], states.get(key, 0.0))
    return states
