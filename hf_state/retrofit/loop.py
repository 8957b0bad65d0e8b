"""A span of layers that runs several times."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_state.retrofit.graft import Gate, Graft, GraftSpec, Inner, Run


@dataclass(frozen=True, kw_only=True)
class Loop(GraftSpec, kind="loop"):
    """Extra passes through consecutive layers, each pass with its own keys and values.

    Args:
        layers: The span, such as `[2, 3]`.
        passes: How often it runs in all. `num_passes=` in `forward` or `generate` overrides this.
        min_passes: In training, draw the number evenly from here up to `passes`.
    """

    layers: tuple[int, ...]
    passes: int = 2
    min_passes: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "min_passes")
        self.require_at_least(self.min_passes or 1, "passes")
        if not self.layers or self.layers != tuple(range(self.layers[0], self.layers[-1] + 1)):
            raise ValueError(
                f"Loop.layers must be consecutive, like [2, 3], not {list(self.layers)}."
            )

    def build(self, backbone: PreTrainedConfig) -> "LoopGraft":
        self.require_layers(backbone, *self.layers)
        return LoopGraft(backbone.hidden_size, self)


class LoopGraft(Graft):
    """An extra pass takes `h += gate * (layer(h) - h)`. Passes share gates, so any number works."""

    level = 1
    gradient_passes: int | None = None  # a stage of training may keep a graph of only the last few

    def __init__(self, hidden_size: int, spec: Loop) -> None:
        super().__init__()
        self.spec = spec
        self.at = nn.ModuleDict({str(index): Gate(hidden_size) for index in spec.layers})

    def draw_passes(self) -> int:
        if self.spec.min_passes is None or not self.training:
            return self.spec.passes
        return int(torch.randint(self.spec.min_passes, self.spec.passes + 1, ()))

    def around(self, index: int, hidden: Tensor, run: Run, inner: Inner) -> Tensor:
        if index not in self.spec.layers:
            return inner(index, hidden, run)
        passes = run.passes[self.name]
        first_traced = passes - (self.gradient_passes or passes)
        hidden = _step(partial(inner, index), hidden, run, traced=first_traced <= 0)
        if index == self.spec.layers[-1]:
            for number in range(1, passes):
                extra = replace(run, scope=f"{run.scope}{self.name}#{number}:")
                for layer in self.spec.layers:
                    again = partial(self._again, inner, layer)
                    hidden = _step(again, hidden, extra, traced=first_traced <= number)
        return hidden

    def _again(self, inner: Inner, layer: int, hidden: Tensor, run: Run) -> Tensor:
        return hidden + self.at[str(layer)](inner(layer, hidden, run) - hidden)


def _step(layer: Callable[[Tensor, Run], Tensor], hidden: Tensor, run: Run, traced: bool) -> Tensor:
    """What an untraced layer adds to the residual stream counts as a constant, so that gradients
    still reach what lies below the loop."""
    if traced:
        return layer(hidden, run)
    with torch.no_grad():
        after = layer(hidden, run)
    return after + (hidden - hidden.detach())
