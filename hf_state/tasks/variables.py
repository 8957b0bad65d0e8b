"""Three variables through straight-line code, after Fan et al. (arXiv 2002.09402).

A statement is one symbol: `x=3 y=0 z=2 y++ if(x>1)z-- print(z)` has the labels `3 0 2 1 1 1`.
"""

from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from hf_state.automata.automaton import Integers

NAMES, MODULUS, THRESHOLD = "xyz", 4, 1
_CHANGES = {"++": 1, "--": -1}


class _Statement(NamedTuple):
    """`if values[tested] > above: values[target] = keep * values[target] + add`."""

    target: int
    keep: int = 1
    add: int = 0
    tested: int = 0
    above: int = -1


_VARIABLES = list(enumerate(NAMES))
_ASSIGNMENTS = {
    f"{name}={value}": _Statement(i, keep=0, add=value)
    for (i, name), value in product(_VARIABLES, range(MODULUS))
}
_INCREMENTS = {
    f"{name}{sign}": _Statement(i, add=add)
    for (i, name), (sign, add) in product(_VARIABLES, _CHANGES.items())
}
_CONDITIONALS = {
    f"if({other}>{THRESHOLD}){name}{sign}": _Statement(i, add=add, tested=j, above=THRESHOLD)
    for ((i, name), (j, other)), (sign, add) in product(
        permutations(_VARIABLES, 2), _CHANGES.items()
    )
}
_PRINTS = {f"print({name})": _Statement(i) for i, name in _VARIABLES}
# Assignments are rare, because each one cuts a chain of dependent statements short.
_KINDS = (_ASSIGNMENTS, 0.05), (_INCREMENTS, 0.4), (_CONDITIONALS, 0.35), (_PRINTS, 0.2)
_TABLE = np.array([statement for kind, _ in _KINDS for statement in kind.values()])
_CHANCES = [share / len(kind) for kind, share in _KINDS for _ in kind]


class Variables:
    """A program sets x, y and z, and goes on at random. Arithmetic is modulo 4.

    Every statement is labelled with the value, after it, of the variable that it writes or prints.
    """

    symbols = tuple(text for kind, _ in _KINDS for text in kind)
    labels = tuple(str(value) for value in range(MODULUS))
    min_length = len(NAMES)

    def sample(
        self, random: np.random.Generator, batch_size: int, length: int
    ) -> tuple[Integers, Integers]:
        ids = random.choice(len(self.symbols), size=(batch_size, length), p=_CHANCES)
        first_values = random.integers(MODULUS, size=(batch_size, len(NAMES)))
        ids[:, : len(NAMES)] = MODULUS * np.arange(len(NAMES)) + first_values
        rows, labels = np.arange(batch_size), np.empty_like(ids)
        values = np.zeros_like(first_values)
        for position in range(length):
            target, keep, add, tested, above = _TABLE[ids[:, position]].T
            old = values[rows, target]
            new = np.where(values[rows, tested] > above, (keep * old + add) % MODULUS, old)
            values[rows, target] = labels[:, position] = new
        return ids, labels
