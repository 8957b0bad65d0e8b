"""AUSSM: an affine mixer whose steps are rotations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_state.mixers.affine import AffineMixer, Steps, as_complex
from hf_state.mixers.base import MixerSpec


@dataclass(frozen=True, kw_only=True)
class AUSSM(MixerSpec, kind="aussm"):
    """The adaptive unitary state space model (Karuvally et al., arXiv 2507.05238).

    Its state is a complex vector per channel, which each token rotates entry by entry and adds to.
    Nothing decays, so it can count modulo any number and cannot forget.

    Args:
        state_size: Complex entries of each channel's state. The hidden size counts the channels.
        conv_size: Taps of a causal convolution on the channels; 0 for none.
    """

    state_size: int = 4
    conv_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "state_size")
        self.require_at_least(0, "conv_size")

    def build(self, hidden_size: int) -> "AUSSMMixer":
        return AUSSMMixer(hidden_size, self)


class AUSSMMixer(AffineMixer):
    """`h_t = exp(iθ(u_t)) h_{t-1} + Δ_t B u_t` and `y_t = Re(C h_t) + D u_t`, under a gate.

    θ is linear. The state is laid out (entry, channel), and B and C are (real, imaginary) pairs.
    """

    def __init__(self, hidden_size: int, spec: AUSSM) -> None:
        super().__init__(hidden_size, spec.conv_size, 2 * spec.state_size * hidden_size)
        self.spec = spec
        self.in_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.gate_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.angle_proj = nn.Linear(hidden_size, spec.state_size * hidden_size)
        self.dt_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.out_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.B = nn.Parameter(torch.empty(spec.state_size, hidden_size, 2))
        self.C = nn.Parameter(torch.empty(spec.state_size, hidden_size, 2))
        self.dt_bias = nn.Parameter(torch.empty(hidden_size))
        self.D = nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.B, std=0.5**0.5)
        nn.init.normal_(self.C, std=self.spec.state_size**-0.5)
        nn.init.uniform_(self.dt_bias, math.log(1e-3), math.log(1e-1))
        nn.init.ones_(self.D)

    def project(self, x: Tensor) -> Tensor:
        return self.in_proj(x)

    def initial(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.B[..., 0].numel(), dtype=torch.complex64)

    def steps(self, u: Tensor) -> Steps:
        angles = self.angle_proj(u).float()
        delta = F.softplus(self.dt_proj(u).float() + self.dt_bias)
        writes = (delta * u)[..., None, :] * as_complex(self.B)
        return Steps(torch.complex(angles.cos(), angles.sin()), writes.flatten(2))

    def read(self, x: Tensor, u: Tensor, states: Tensor) -> Tensor:
        y = (as_complex(self.C) * states.unflatten(-1, self.C.shape[:2])).sum(dim=-2).real
        return self.out_proj((y + self.D * u).to(x.dtype) * F.silu(self.gate_proj(x)))
