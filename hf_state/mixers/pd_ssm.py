"""PD-SSM: an affine mixer whose steps are an index map times a complex diagonal."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_state.mixers.affine import AffineMixer, Steps, as_complex
from hf_state.mixers.base import MixerSpec


@dataclass(frozen=True, kw_only=True)
class PDSSM(MixerSpec, kind="pd_ssm"):
    """The structured sparse state space model PD-SSM (Terzić et al., arXiv 2509.22284).

    Its state is a complex vector, whose entries each token shrinks, rotates, moves and adds to.

    Args:
        state_size: Complex entries of the state.
        dictionary_size: Matrices that a token mixes to choose where each entry goes.
        conv_size: Taps of a causal convolution on the input; 0 for none.
    """

    state_size: int = 32
    dictionary_size: int = 8
    conv_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "state_size", "dictionary_size")
        self.require_at_least(0, "conv_size")

    def build(self, hidden_size: int) -> "PDSSMMixer":
        return PDSSMMixer(hidden_size, self)


class PDSSMMixer(AffineMixer):
    """`h_t = P_t D_t h_{t-1} + B u_t` from `h_0 = (1, 0, ...)`, with a linear readout.

    P is the hard maximum of a mixture of the `dictionary [K, from, to]`, with the gradient of a
    softmax. D's magnitudes and phases come from two MLPs that end in a sigmoid.
    """

    def __init__(self, hidden_size: int, spec: PDSSM) -> None:
        size = spec.state_size
        super().__init__(hidden_size, spec.conv_size, size * size)
        self.spec = spec
        self.selector = nn.Linear(hidden_size, spec.dictionary_size, bias=False)
        self.dictionary = nn.Parameter(torch.empty(spec.dictionary_size, size, size))
        self.magnitude, self.phase = (
            nn.Sequential(nn.Linear(hidden_size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
            for _ in range(2)
        )
        self.b_proj = nn.Linear(hidden_size, 2 * size, bias=False)
        self.out_proj = nn.Linear(2 * size, hidden_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.dictionary, std=self.spec.state_size**-0.5)

    def initial(self, x: Tensor) -> Tensor:
        first = torch.arange(self.spec.state_size, device=x.device) == 0
        return first.to(torch.complex64).expand(len(x), -1)

    def steps(self, u: Tensor) -> Steps:
        magnitude = self.magnitude(u).float().sigmoid()
        angles = math.tau * self.phase(u).float().sigmoid()
        diagonal = torch.complex(magnitude * angles.cos(), magnitude * angles.sin())
        weights = self.selector(u).float().softmax(dim=-1)
        logits = torch.tensordot(weights, self.dictionary.float(), dims=1)
        return Steps(diagonal, as_complex(self.b_proj(u).unflatten(-1, (-1, 2))), logits)

    def read(self, x: Tensor, u: Tensor, states: Tensor) -> Tensor:
        return self.out_proj(torch.view_as_real(states).flatten(2).to(x.dtype))
