"""Counting and remembering real tokens, so that padding and cuts change nothing."""

import torch
from torch import Tensor

from hf_state.mixers.base import take_columns, where_rows


def count_tokens(count: Tensor, length: int, mask: Tensor | None, reset: Tensor | None) -> Tensor:
    """How many real tokens its document holds after each position: `[B, T]`, from `count [B]`.

    A real token's position in its document is one less.
    """
    steps = torch.ones_like(count)[:, None].expand(-1, length) if mask is None else mask
    counts = count[:, None] + steps.cumsum(dim=1)
    if reset is None:
        return counts
    return counts - ((counts - 1) * reset).cummax(dim=1).values


def latest(x: Tensor, mask: Tensor | None, keep: int) -> Tensor:
    """The last `keep` real entries of `x [B, T, ...]`, with zeros in front if a row has fewer."""
    start = x.shape[1] - keep
    if mask is None:
        # A copy, so that a state does not keep a whole input alive.
        return x[:, start:].clone() if start else x
    order = mask.byte().argsort(dim=1, stable=True)[:, start:]
    return where_rows(mask.gather(1, order), take_columns(x, order), x.new_zeros(()))


def after_real(count: int, mask: Tensor | None) -> Tensor | None:
    """`mask` with `count` real columns in front."""
    return None if mask is None else torch.cat([mask.new_ones(len(mask), count), mask], dim=1)
