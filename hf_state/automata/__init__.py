"""Finite-state machines: their files, and reading one from a model's weights."""

from hf_state.automata.automaton import Automaton
from hf_state.automata.certification import Certificate, certify
from hf_state.automata.extraction import extract

__all__ = ["Automaton", "Certificate", "certify", "extract"]
