"""Mamba: an affine mixer whose steps are real and diagonal."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_state.mixers.affine import AffineMixer, Steps
from hf_state.mixers.base import MixerSpec, initialise


@dataclass(frozen=True, kw_only=True)
class Mamba(MixerSpec, kind="mamba"):
    """Mamba (Gu and Dao, arXiv 2312.00752), with negative eigenvalues (Grazzi et al., 2411.12537).

    Its state is a real vector per channel, which each token scales entry by entry and adds to.

    Args:
        state_size: Entries of each channel's state.
        expand: Channels, as a multiple of the hidden size.
        conv_size: Taps of the causal convolution on the channels; 0 for none.
        negative_eigenvalues: Scale by `2·exp(ΔA) − 1` in place of `exp(ΔA)`. Parity needs this.
    """

    state_size: int = 16
    expand: int = 2
    conv_size: int = 4
    negative_eigenvalues: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "state_size", "expand")
        self.require_at_least(0, "conv_size")

    def build(self, hidden_size: int) -> "MambaMixer":
        return MambaMixer(hidden_size, self)


class MambaMixer(AffineMixer):
    """`h_t = (2·exp(Δ_t A) − 1) h_{t-1} + Δ_t B_t u_t` and `y_t = C_t h_t + D u_t`, under a gate.

    The state is laid out (entry, channel), so that the long axis is the one that is vectorised.
    """

    def __init__(self, hidden_size: int, spec: Mamba) -> None:
        width, rank = spec.expand * hidden_size, math.ceil(hidden_size / 16)
        super().__init__(width, spec.conv_size, spec.state_size * width)
        self.spec = spec
        self.in_proj = nn.Linear(hidden_size, width, bias=False)
        self.gate_proj = nn.Linear(hidden_size, width, bias=False)
        self.dt_down = nn.Linear(width, rank, bias=False)
        self.dt_up = nn.Linear(rank, width, bias=False)
        self.b_proj = nn.Linear(width, spec.state_size, bias=False)
        self.c_proj = nn.Linear(width, spec.state_size, bias=False)
        self.out_proj = nn.Linear(width, hidden_size, bias=False)
        self.A_log = nn.Parameter(torch.empty(spec.state_size, width))
        self.dt_bias = nn.Parameter(torch.empty(width))
        self.D = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.A_log, torch.arange(1.0, self.spec.state_size + 1).log()[:, None])
        nn.init.uniform_(self.dt_bias, math.log(1e-3), math.log(1e-1))
        nn.init.ones_(self.D)

    def project(self, x: Tensor) -> Tensor:
        return self.in_proj(x)

    def initial(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.A_log.numel(), dtype=torch.float32)

    def steps(self, u: Tensor) -> Steps:
        delta = F.softplus(self.dt_up(self.dt_down(u)).float() + self.dt_bias)[..., None, :]
        diagonal = (delta * -self.A_log.float().exp()).exp()
        if self.spec.negative_eigenvalues:
            diagonal = 2 * diagonal - 1
        writes = self.b_proj(u)[..., None] * (delta * u[..., None, :])
        return Steps(diagonal.flatten(2), writes.flatten(2))

    def read(self, x: Tensor, u: Tensor, states: Tensor) -> Tensor:
        y = (self.c_proj(u)[..., None] * states.unflatten(-1, self.A_log.shape)).sum(dim=-2)
        return self.out_proj((y + self.D * u).to(x.dtype) * F.silu(self.gate_proj(x)))
