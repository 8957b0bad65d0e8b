"""Reading the machine that a model's weights compute."""

from typing import TYPE_CHECKING

import numpy as np

from hf_state.automata.automaton import Automaton, smallest_machine
from hf_state.automata.classifier import model_labels, model_symbols
from hf_state.automata.search import MAX_CONFIGURATIONS, Search
from hf_state.automata.stepper import Stepper, finite_mixers
from hf_state.modes import evaluating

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
    return smallest_machine(symbols, labels, np.concatenate([a.successors for a in arcs]), given)
