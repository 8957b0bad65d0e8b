"""The `evaluate` metric for state tracking. Importing this module imports `evaluate`."""

from typing import Any

import datasets
import evaluate
import numpy as np
from numpy.typing import ArrayLike

IGNORED = -100
_NEVER = np.iinfo(np.int64).max


class LengthAccuracy(evaluate.Metric):
    """The first failing length, and accuracy over lengths that double.

    Unlike most metrics it stores no inputs, only counts, so its memory does not grow with length.
    `compute` returns:

    - `first_failing_length`: the shortest prefix with a wrong label, or None;
    - `accuracy`: the share of all labels that were right;
    - `by_length`: for each `length` 1, 2, 4, ... up to the longest, the `accuracy` of the labels
      since the previous one, and the `sequence_accuracy`: the share of sequences with no error yet.
    """

    _longest: int

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True)
        self._clear()

    def add_batch(self, *, predictions: ArrayLike, references: ArrayLike, offset: int = 0) -> None:
        """Count label ids `[B, T]`, except where the reference is -100.

        With an `offset`, they continue the previous batch's sequences after that many positions.
        """
        predicted, expected = np.asarray(predictions), np.asarray(references)
        if predicted.ndim != 2 or predicted.shape != expected.shape:
            raise ValueError(
                "predictions and references must be label ids of one shape [B, T], "
                f"not {list(predicted.shape)} and {list(expected.shape)}."
            )
        if offset == 0:
            self._first_errors.append(np.full(len(expected), _NEVER))
        elif not self._first_errors or len(self._first_errors[-1]) != len(expected):
            raise ValueError("A batch with an offset must continue the rows of the batch before.")
        lengths = offset + 1 + np.arange(expected.shape[1])
        counted = expected != IGNORED
        wrong = counted & (predicted != expected)
        # The exponent of n - 1 is 0 for the length 1, 1 for 2, 2 for 3 and 4, and so on.
        ranges = np.frexp(lengths - 1)[1]
        np.add.at(self._counted, ranges, counted.sum(axis=0))
        np.add.at(self._wrong, ranges, wrong.sum(axis=0))
        first = np.where(wrong, lengths, _NEVER).min(axis=1, initial=_NEVER)
        np.minimum(self._first_errors[-1], first, out=self._first_errors[-1])
        self._longest = int(lengths[counted.any(axis=0)].max(initial=self._longest))

    def add(self, *, prediction: ArrayLike, reference: ArrayLike) -> None:
        """Count one sequence."""
        self.add_batch(
            predictions=np.asarray(prediction)[None], references=np.asarray(reference)[None]
        )

    def compute(self, *, predictions: Any = None, references: Any = None) -> dict[str, Any]:
        """Report on all that was added, and on these sequences of any lengths. Then start anew."""
        if predictions is not None or references is not None:
            for prediction, reference in zip(predictions, references, strict=True):
                self.add(prediction=prediction, reference=reference)
        if not self._longest:
            raise ValueError("There are no labels to score; call add_batch first.")
        first_errors = np.concatenate(self._first_errors)
        by_length = []
        for index in np.flatnonzero(self._counted).tolist():
            length = min(2**index, self._longest)
            accuracy = 1 - float(self._wrong[index] / self._counted[index])
            intact = float((first_errors > length).mean())
            by_length.append({"length": length, "accuracy": accuracy, "sequence_accuracy": intact})
        report = {
            "first_failing_length": int(first_errors.min()) if self._wrong.any() else None,
            "accuracy": 1 - float(self._wrong.sum() / self._counted.sum()),
            "by_length": by_length,
        }
        self._clear()
        return report

    def _clear(self) -> None:
        self._counted, self._wrong = np.zeros((2, 64), dtype=np.int64)
        self._first_errors: list[np.ndarray] = []
        self._longest = 0

    def _info(self) -> evaluate.MetricInfo:
        ids = datasets.List(datasets.Value("int64"))
        return evaluate.MetricInfo(
            description="The first failing length and accuracy by length of a token classifier.",
            citation="",
            features=datasets.Features({"predictions": ids, "references": ids}),
        )

    def _build_data_dir(self) -> str:
        # The base class would create a cache folder, which this metric has no use for.
        return ""
