"""Seeded random inputs for a machine, with its labels."""

from typing import NamedTuple

import numpy as np

from hf_state.automata.automaton import Automaton, Integers


class Sample(NamedTuple):
    """Indices `[B, T]` into a machine's symbols, and into its labels and states after each."""

    ids: Integers
    labels: Integers
    states: Integers


class _Arcs(NamedTuple):
    """The arcs that can be taken at one position. Those into state s are `bounds[s : s + 2]`."""

    sources: Integers
    symbols: Integers
    bounds: Integers


class Sampler:
    """Draws labelled sequences. The same seed and calls give the same samples."""

    def __init__(self, automaton: Automaton, *, seed: int = 0) -> None:
        self.automaton = automaton
        self._random = np.random.default_rng(seed)
        self._arcs = [self._arcs_from(np.array([automaton.start]))]
        self._known: dict[bytes, _Arcs] = {}

    def uniform(self, batch_size: int, length: int) -> Sample:
        """Independent, equally likely symbols."""
        return self.label(self._uniform_ids(batch_size, length))

    def covering(self, batch_size: int, length: int) -> Sample:
        """Rows that each take a random arc at a random position, however rare that arc is.

        Uniform symbols soon fall into an acceptor's sink, and seldom reach its deep states. Here
        the way to the chosen arc is walked backwards from it, and only the rest is uniform.
        """
        ids = self._uniform_ids(batch_size, length)
        pivots = self._random.integers(length, size=batch_size)
        draws = self._random.random((length, batch_size))
        states = np.zeros(batch_size, dtype=np.int64)
        for position in reversed(range(pivots.max() + 1)):
            arcs, walking = self._arcs_at(position), pivots > position
            low = np.where(walking, arcs.bounds[states], 0)
            high = np.where(walking, arcs.bounds[states + 1], len(arcs.sources))
            chosen = low + (draws[position] * (high - low)).astype(np.int64)
            states = arcs.sources[chosen]
            np.copyto(ids[:, position], arcs.symbols[chosen], where=pivots >= position)
        return self.label(ids)

    def label(self, ids: Integers) -> Sample:
        """Label any symbol indices `[B, T]`, such as a counterexample's."""
        states = self.automaton.trace(ids)
        return Sample(ids, self.automaton.outputs[states], states)

    def _uniform_ids(self, batch_size: int, length: int) -> Integers:
        if min(batch_size, length) < 1:
            raise ValueError(f"Cannot draw {batch_size} rows of length {length}; 1 is the least.")
        return self._random.integers(len(self.automaton.symbols), size=(batch_size, length))

    def _arcs_at(self, position: int) -> _Arcs:
        while len(self._arcs) <= position:
            reached = np.flatnonzero(np.diff(self._arcs[-1].bounds))
            # The reachable sets soon repeat, so long rows share a few lists of arcs.
            key = reached.tobytes()
            if key not in self._known:
                self._known[key] = self._arcs_from(reached)
            self._arcs.append(self._known[key])
        return self._arcs[position]

    def _arcs_from(self, states: Integers) -> _Arcs:
        targets = self.automaton.table[states].ravel()
        order = np.argsort(targets, kind="stable")
        rows, symbols = np.divmod(order, len(self.automaton.symbols))
        bounds = np.searchsorted(targets[order], np.arange(len(self.automaton.states) + 1))
        return _Arcs(states[rows], symbols, bounds)
