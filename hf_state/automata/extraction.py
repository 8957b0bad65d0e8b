"""Reading the machine that a model's weights compute."""

from typing import TYPE_CHECKING

import numpy as np

from hf_state.automata.automaton import Automaton, Integers, equivalence_classes
from hf_state.automata.classifier import evaluating, model_labels, model_symbols
from hf_state.automata.search import MAX_CONFIGURATIONS, Search
from hf_state.automata.stepper import Stepper, finite_mixers

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def extract(
    model: "PreTrainedModel",
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    max_configurations: int = MAX_CONFIGURATIONS,
    progress: bool = False,
) -> Automaton:
    """The smallest machine that gives an NFSM token classifier's label after every input.

    States are named by their labels if those all differ, and q0, q1, ... otherwise. A model has no
    label before the first symbol, so the start gets one that keeps the machine smallest.

    The arguments are those of `certify`. Where that cannot say, this raises a ValueError.
    """
    mixers, symbols = finite_mixers(model), model_symbols(model.config, tokenizer)
    with evaluating(model):
        stepper = Stepper(model, mixers, np.array(list(symbols.values())))
        no_companion = np.zeros((1, len(symbols)), dtype=np.int64)
        arcs = list(Search(stepper, no_companion, 0, max_configurations).expand(progress))
    # Logits that share a name give the same label.
    names = model_labels(model.config)
    labels = {name: i for i, name in enumerate(dict.fromkeys(names))}
    given = np.array([labels[name] for name in names])[np.concatenate([a.labels for a in arcs])]
    table, outputs = _smallest_moore(np.concatenate([a.successors for a in arcs]), given)
    if len(set(outputs)) == len(outputs):
        states = tuple(np.array(list(labels), dtype=object)[outputs])
    else:
        states = tuple(f"q{i}" for i in range(len(outputs)))
    return Automaton(
        symbols=tuple(symbols), states=states, labels=tuple(labels), table=table, outputs=outputs
    )


def _smallest_moore(successors: Integers, labels: Integers) -> tuple[Integers, Integers]:
    """The `table` and `outputs`, from state 0, of a machine whose labels are on its arcs.

    The readout sees the token as well as the state, so a configuration can be entered with several
    labels. Each pair of a class of equivalent configurations and such a label is one state.
    """
    classes = equivalence_classes(successors, labels)
    count = int(labels.max()) + 1
    # Configurations are numbered nearest first, and this keeps their order.
    members = np.sort(np.unique(classes, return_index=True)[1])
    rows = (classes[successors[members]] * count + labels[members]).tolist()
    arcs = dict(zip(classes[members].tolist(), rows, strict=True))
    entered = [pair for row in rows for pair in row]
    # If no arc returns to the initial class, it is a state of its own, whose label is never given.
    start = next((pair for pair in entered if pair // count == classes[0]), int(classes[0]) * count)
    place = {pair: i for i, pair in enumerate(dict.fromkeys([start, *entered]))}
    table = [[place[to] for to in arcs[pair // count]] for pair in place]
    return np.array(table), np.array(list(place)) % count
