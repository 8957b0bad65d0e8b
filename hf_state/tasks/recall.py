"""Associative recall across a gap: `b=7 a=2 d=2 c=5`, filler, then `c? a? d? b?`."""

import numpy as np

from hf_state.automata.automaton import Integers
from hf_state.labels import IGNORED

KEYS, VALUES, FILLER = "abcd", "01234567", "stuvwxyz"


class Recall:
    """Each key is given a random value, and is asked for it at the end of the row.

    A question stands at least `length - 7` tokens after its answer. The values are independent
    and are never repeated as inputs, so a model that cannot see them gets one in eight right.
    """

    symbols = (
        *(f"{key}={value}" for key in KEYS for value in VALUES),
        *FILLER,
        *(f"{key}?" for key in KEYS),
    )
    labels = tuple(VALUES)
    min_length = 2 * len(KEYS)

    def sample(
        self, random: np.random.Generator, batch_size: int, length: int
    ) -> tuple[Integers, Integers]:
        count, first = len(KEYS), self.symbols.index
        told, asked = random.random((2, batch_size, count)).argsort(axis=-1)
        values = random.integers(len(VALUES), size=(batch_size, count))
        ids = first(FILLER[0]) + random.integers(len(FILLER), size=(batch_size, length))
        ids[:, :count] = told * len(VALUES) + np.take_along_axis(values, told, axis=1)
        ids[:, -count:] = first(f"{KEYS[0]}?") + asked
        labels = np.full_like(ids, IGNORED)
        labels[:, -count:] = np.take_along_axis(values, asked, axis=1)
        return ids, labels
