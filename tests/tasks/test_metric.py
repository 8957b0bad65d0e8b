"""The `evaluate` metric."""

import evaluate
import numpy as np
import pytest

from hf_state.tasks.metric import LengthAccuracy


def test_report_on_sequences_of_unequal_length():
    metric = LengthAccuracy()
    assert isinstance(metric, evaluate.Metric)
    report = metric.compute(
        predictions=[[1, 1, 0, 1, 1, 1], [1, 0, 1]], references=[[1, 1, 1, 1, 1, 1], [1, -100, 1]]
    )
    assert report == {
        "first_failing_length": 3,
        "accuracy": 7 / 8,
        "by_length": [
            {"length": 1, "accuracy": 1, "sequence_accuracy": 1},
            {"length": 2, "accuracy": 1, "sequence_accuracy": 1},
            {"length": 4, "accuracy": pytest.approx(2 / 3), "sequence_accuracy": 0.5},
            {"length": 6, "accuracy": 1, "sequence_accuracy": 0.5},
        ],
    }
    assert metric.compute(predictions=[[1]], references=[[1]])["first_failing_length"] is None


def test_pieces_give_the_report_of_whole_sequences():
    references = np.zeros((8, 100), dtype=int)
    predictions = (np.random.default_rng(0).random((8, 100)) < 0.02).astype(int)
    metric = LengthAccuracy()
    for rows in (slice(0, 3), slice(3, 8)):
        for offset in range(0, 100, 7):
            piece = rows, slice(offset, offset + 7)
            metric.add_batch(
                predictions=predictions[piece], references=references[piece], offset=offset
            )
    assert metric.compute() == metric.compute(predictions=predictions, references=references)


def test_mistakes_are_refused():
    metric = LengthAccuracy()
    with pytest.raises(ValueError, match="no labels"):
        metric.compute()
    with pytest.raises(ValueError, match="one shape"):
        metric.add_batch(predictions=[[1, 2]], references=[[1]])
    with pytest.raises(ValueError, match="continue the rows"):
        metric.add_batch(predictions=[[1]], references=[[1]], offset=4)
