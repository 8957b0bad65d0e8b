"""Deep states on their way to the shallow layers of later tokens (Fan et al., arXiv 2002.09402).

The native Feedback architecture and the `Feedback` graft both run on this.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_state.mixers.base import State, columns, take_columns
from hf_state.mixers.history import after_real, count_tokens, latest


@dataclass(frozen=True)
class FeedbackLine:
    """The `deep [B, block_size, D]` states of each row's last real tokens, and the `count [B]`."""

    block_size: int

    def initial(self, x: Tensor) -> State:
        deep = x.new_zeros(len(x), self.block_size, x.shape[-1], dtype=torch.float32)
        return {"deep": deep, "count": x.new_zeros(len(x), dtype=torch.long)}

    def max_tokens(self, state: State, mask: Tensor | None, reset: Tensor | None) -> int:
        """How many of the coming positions may run at once: up to the first end of a block."""
        if self.block_size == 1:
            return 1
        mask, reset = (columns(rows, slice(self.block_size)) for rows in (mask, reset))
        length = next((r.shape[1] for r in (mask, reset) if r is not None), self.block_size)
        ends = self._ends(count_tokens(state["count"], length, mask, reset), mask).any(dim=0)
        return int(ends.byte().argmax()) + 1 if ends.any() else length

    def push(
        self, state: State, deep: Tensor, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[State, Tensor]:
        """Take in the states of one piece. Also gives the rows `[B]` whose block it ended."""
        counts = count_tokens(state["count"], deep.shape[1], mask, reset)
        line = torch.cat([state["deep"], deep.float()], dim=1)
        line = latest(line, after_real(self.block_size, mask), self.block_size)
        return {"deep": line, "count": counts[:, -1]}, self._ends(counts, mask)[:, -1]

    def delayed(self, state: State, length: int, mask: Tensor | None) -> Tensor:
        """For the next `length` positions, the state `block_size` real tokens back.

        It is zero before the first token, and meaningless past `block_size` new ones. A piece that
        opens a new document needs a new line.
        """
        arrived = count_tokens(torch.zeros_like(state["count"]), length, mask, None)
        return take_columns(state["deep"], (arrived - 1).clamp(0, self.block_size - 1))

    def _ends(self, counts: Tensor, mask: Tensor | None) -> Tensor:
        ends = counts % self.block_size == 0
        return ends if mask is None else ends & mask
