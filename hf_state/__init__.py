"""Recurrent state that lasts, for Hugging Face models.

Importing the package registers its architectures with transformers' Auto classes. The names below
are its public interface.
"""

from hf_state import auto  # noqa: F401
from hf_state.automata.automaton import Automaton
from hf_state.automata.certification import certify
from hf_state.automata.extraction import extract
from hf_state.mixers.attention import Attention
from hf_state.mixers.base import Mixer
from hf_state.mixers.block_recurrent import BlockRecurrent
from hf_state.mixers.custom import StepMixer, register_mixer
from hf_state.mixers.delta_product import DeltaProduct
from hf_state.mixers.nfsm import NFSM
from hf_state.models.configs import (
    BlockRecurrentConfig,
    DeltaProductConfig,
    FeedbackConfig,
    NFSMConfig,
    StateConfig,
)

__all__ = [
    "NFSM",
    "Attention",
    "Automaton",
    "BlockRecurrent",
    "BlockRecurrentConfig",
    "DeltaProduct",
    "DeltaProductConfig",
    "FeedbackConfig",
    "Mixer",
    "NFSMConfig",
    "StateConfig",
    "StepMixer",
    "certify",
    "extract",
    "register_mixer",
]
