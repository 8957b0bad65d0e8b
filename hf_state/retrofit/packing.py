"""Packed documents run as rows of their own, so that no backbone can let one leak into another."""

import torch
from torch import Tensor

from hf_state.mixers.history import count_tokens


class Unpacking:
    """Moves tensors between packed rows `[B, T, ...]` and one right-padded row per document."""

    def __init__(self, reset: Tensor, mask: Tensor | None) -> None:
        self.real = torch.ones_like(reset) if mask is None else mask
        start = reset.new_zeros(len(reset), dtype=torch.long)
        position = count_tokens(start, reset.shape[1], mask, reset) - 1
        opens = (self.real & (position == 0)).flatten()
        self.document = (opens.cumsum(dim=0) - 1).clamp(min=0).view_as(reset)
        self.position = position.clamp(min=0)

    def unpack(self, x: Tensor) -> Tensor:
        rows = x.new_zeros(int(self.document.max()) + 1, int(self.position.max()) + 1, *x.shape[2:])
        return rows.index_put((self.document[self.real], self.position[self.real]), x[self.real])

    def pack(self, x: Tensor) -> Tensor:
        return x[self.document, self.position]
