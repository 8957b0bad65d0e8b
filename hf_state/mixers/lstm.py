"""The LSTM as a mixer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_state.mixers.base import MixerSpec, State, initialise, piecewise_on_cpu
from hf_state.mixers.custom import StepMixer
from hf_state.mixers.fusion import is_stock


@dataclass(frozen=True, kw_only=True)
class LSTM(MixerSpec, kind="lstm"):
    """The LSTM (Hochreiter and Schmidhuber, 1997), with a forget gate.

    Its update is not affine in the state, so it has no parallel scan.

    Args:
        width: Number of cells. The default is the hidden size.
    """

    width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "width")

    def build(self, hidden_size: int) -> "LSTMMixer":
        return LSTMMixer(hidden_size, self)


class LSTMMixer(StepMixer):
    """The state is `hidden` and `cell [B, W]`, both float32.

    The gates are in torch's order: input, forget, cell, output. The weights are linear layers, so
    that LoRA can adapt them. torch's fused LSTM knows nothing of padding, resets or adapters, and
    with any of those the mixer goes a token at a time.
    """

    def __init__(self, hidden_size: int, spec: LSTM) -> None:
        super().__init__()
        self.width = spec.width or hidden_size
        self.input_proj = nn.Linear(hidden_size, 4 * self.width, bias=False)
        self.state_proj = nn.Linear(self.width, 4 * self.width, bias=False)
        self.bias = nn.Parameter(torch.empty(4 * self.width))
        self.out_proj = nn.Linear(self.width, hidden_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The forget gate starts ajar, so that early gradients reach some way back.
        initialise(self.bias, torch.tensor([0.0, 1.0, 0.0, 0.0]).repeat_interleave(self.width))

    def initial(self, x: Tensor) -> State:
        zeros = x.new_zeros(len(x), self.width, dtype=torch.float32)
        return {"hidden": zeros, "cell": zeros}

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        gates = self.input_proj(x).float() + self.state_proj(state["hidden"].to(x.dtype))
        write, keep, candidate, show = (gates + self.bias).chunk(4, dim=-1)
        cell = keep.sigmoid() * state["cell"] + write.sigmoid() * candidate.tanh()
        hidden = show.sigmoid() * cell.tanh()
        return self.out_proj(hidden.to(x.dtype)), {"hidden": hidden, "cell": cell}

    @piecewise_on_cpu
    def forward(
        self,
        x: Tensor,
        state: State | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        layers = self.input_proj, self.state_proj
        stock = all(is_stock(layer, nn.Linear, x) for layer in layers)
        # For one token, laying the weights out for the fused kernel costs more than the step.
        if x.shape[1] == 1 or mask is not None or reset is not None or not stock:
            return super().forward(x, state, mask=mask, reset=reset)
        state = state or self.initial(x)
        weights = *(layer.weight for layer in layers), self.bias, torch.zeros_like(self.bias)
        with torch.autocast(x.device.type, enabled=False):
            y, hidden, cell = torch.lstm(
                x.float(),
                (state["hidden"][None], state["cell"][None]),
                [weight.float() for weight in weights],
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=True,
            )
        return self.out_proj(y.to(x.dtype)), {"hidden": hidden[0], "cell": cell[0]}
