"""A user's labelled sequences: `tokens`, and `labels` for each token or for the last."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from hf_state.automata.automaton import Integers
from hf_state.automata.files import check_names, in_natural_order
from hf_state.labels import IGNORED
from hf_state.reading import check_bytes, located
from hf_state.tasks.cells import labelled_rows
from hf_state.tasks.tables import MAX_BYTES, read_table


@dataclass(frozen=True, kw_only=True, eq=False)
class Sequences:
    """Rows laid end to end.

    Attributes:
        ids: Each token's index into `symbols`.
        given: Each token's index into `labels`, or -100.
        bounds: Row i is `bounds[i] : bounds[i + 1]`, and ends with a label.
        skipped: How many rows of the file had no labelled token.
        first_rows: For each "symbol" and "label", the row of the file where it first stands.
    """

    symbols: tuple[str, ...]
    labels: tuple[str, ...]
    ids: Integers
    given: Integers
    bounds: Integers
    skipped: int = 0
    first_rows: dict[str, dict[str, int]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        """Read JSON Lines, CSV or Parquet, by the name's ending."""
        with located(path):
            rows = read_table(Path(path), ("tokens", "labels"))
            check_bytes(Path(path), MAX_BYTES)
            return cls.from_rows((number, row["tokens"], row["labels"]) for number, row in rows)

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[int, Any, Any]]) -> Self:
        """Build from each row's number, tokens and labels, as the cells of a file hold them."""
        words: list[str] = []
        marks: list[str | None] = []
        first_rows: dict[str, dict[str, int]] = {"symbol": {}, "label": {}}
        bounds, skipped = [0], 0
        for number, row, given in labelled_rows(rows):
            for kind, seen in (("symbol", row), ("label", given)):
                if fresh := {
                    n: number for n in seen if n is not None and n not in first_rows[kind]
                }:
                    with located(f"Row {number}"):
                        check_names(kind, list(fresh))
                    first_rows[kind] |= fresh
            if row:
                words += row
                marks += given
                bounds.append(len(words))
            skipped += not row
        if not words:
            raise ValueError("No row has a labelled token.")
        symbols, names = (
            {name: i for i, name in enumerate(in_natural_order(found))}
            for found in first_rows.values()
        )
        return cls(
            symbols=tuple(symbols),
            labels=tuple(names),
            ids=np.array([symbols[word] for word in words]),
            given=np.array([IGNORED if mark is None else names[mark] for mark in marks]),
            bounds=np.array(bounds),
            skipped=skipped,
            first_rows=first_rows,
        )

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def lengths(self) -> Integers:
        return np.diff(self.bounds)

    @property
    def positions(self) -> Integers:
        """Each token's place in its row."""
        return np.arange(len(self.ids)) - np.repeat(self.bounds[:-1], self.lengths)

    def select(self, rows: Integers, max_length: int | None = None) -> Self:
        """These rows, each up to its last label within `max_length`. One with none is left out."""
        starts, ends = self.bounds[rows], self.bounds[rows + 1]
        if max_length is not None:
            after_labels = np.r_[0, np.flatnonzero(self.given >= 0) + 1]
            limits = np.minimum(ends, starts + min(max_length, len(self.ids)))
            ends = after_labels[np.searchsorted(after_labels, limits, side="right") - 1]
            starts, ends = starts[ends > starts], ends[ends > starts]
        bounds = np.r_[0, np.cumsum(ends - starts)]
        tokens = np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], ends - starts)
        return replace(self, ids=self.ids[tokens], given=self.given[tokens], bounds=bounds)

    def kinds(self) -> Integers:
        """A number for each row, which rows with the same tokens share."""
        numbers: dict[bytes, int] = {}
        rows = np.split(self.ids, self.bounds[1:-1])
        return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])
