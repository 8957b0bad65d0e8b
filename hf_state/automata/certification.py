"""Proving that a model gives a machine's labels at every length."""

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from hf_state.automata.automaton import Automaton, check_target
from hf_state.automata.classifier import label_ids, model_labels, token_ids
from hf_state.automata.search import MAX_CONFIGURATIONS, Search
from hf_state.automata.stepper import CannotSay, Stepper, finite_mixers
from hf_state.modes import evaluating

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# Another batch shape or device can round each of two logits the other way.
_ROUNDING = 2 * torch.finfo(torch.bfloat16).eps


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """The verdict of `certify`. It is true only if the model is exact.

    Attributes:
        exact: True if every label of every input is right, False if not, None for "cannot say".
        reason: One sentence on what was proved, what went wrong, or why nothing can be said.
        counterexample: If `exact` is False, a shortest input whose last label is wrong.
        margin: The least lead of a chosen logit over its runner-up, among the next states and
            labels that the search met. Errors in the logits below half of it change none of them.
        configurations: How many configurations the search met.
        bfloat16: If the model is exact, whether it also is when cast to bfloat16, with every lead
            wider than two steps of that dtype's rounding.
    """

    exact: bool | None
    reason: str
    counterexample: list[str] | None = None
    margin: float | None = None
    configurations: int = 0
    bfloat16: bool | None = None

    def __bool__(self) -> bool:
        return self.exact is True

    def __str__(self) -> str:
        if self.exact:
            verdict = "and it holds in" if self.bfloat16 else "which is too thin for"
            return f"Exact. {self.reason} The margin is {self.margin:.3g}, {verdict} bfloat16."
        if self.counterexample:
            shortest = " ".join(self.counterexample)
            return f"Not exact. Shortest counterexample: {shortest}\n{self.reason}"
        return f"Cannot say. {self.reason}"


def certify(
    model: "PreTrainedModel",
    target: Automaton,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    max_configurations: int = MAX_CONFIGURATIONS,
    progress: bool = False,
) -> Certificate:
    """Prove that an NFSM token classifier gives the target's labels on every input, of any length.

    It runs the model on each symbol from each configuration of states that some input reaches. A
    wrong model gets a shortest counterexample, and one with no finite state gets "cannot say".

    The verdict holds for the model's present dtype and device, in evaluation mode. If it is
    exact, the search is repeated on a copy in bfloat16.

    Args:
        model: Its symbols are `config.symbols`, or else its token ids: "0", "1" and so on.
        target: Matched to the model by the names of its symbols and labels.
        tokenizer: Names the model's symbols, in place of its config.
        max_configurations: Past this many, the verdict is "cannot say".
        progress: Count configurations on stderr.
    """
    check_target(target)
    result = _search(model, target, tokenizer, max_configurations, progress)
    if result.exact and any(p.dtype != torch.bfloat16 for p in model.parameters()):
        cast = copy.deepcopy(model).bfloat16()
        with _WideProducts():
            again = _search(cast, target, tokenizer, max_configurations, progress)
        return replace(result, bfloat16=bool(again.bfloat16))
    return result


class _WideProducts(TorchFunctionMode):
    """Sums a linear layer's products in float32 and rounds once, as bfloat16 hardware does.

    A CPU without such hardware gets the same from torch, but twenty times more slowly.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs:
            wide: list[Any] = [x if x is None else x.float() for x in args]
            return func(*wide).to(args[0].dtype)
        return func(*args, **kwargs or {})


def _search(
    model: "PreTrainedModel",
    target: Automaton,
    tokenizer: "PreTrainedTokenizerBase | None",
    max_configurations: int,
    progress: bool,
) -> Certificate:
    search = None
    try:
        mixers = finite_mixers(model)
        tokens, labels = token_ids(target, model.config, tokenizer), label_ids(target, model.config)
        with evaluating(model):
            stepper = Stepper(model, mixers, tokens)
            search = Search(stepper, target.table, target.start, max_configurations)
            for arcs in search.expand(progress):
                expected = target.outputs[arcs.companions]
                for row, symbol in np.argwhere(labels[arcs.labels] != expected)[:1].tolist():
                    given = model_labels(model.config)[arcs.labels[row, symbol]]
                    right = target.labels[expected[row, symbol]]
                    path = [*search.path(arcs.first + row), symbol]
                    return Certificate(
                        exact=False,
                        reason=f"At step {len(path):,} the model says {given!r}, not {right!r}.",
                        counterexample=[target.symbols[i] for i in path],
                        margin=stepper.margin,
                        configurations=len(search),
                    )
    except CannotSay as error:
        return Certificate(exact=None, reason=str(error), configurations=len(search or ()))
    return Certificate(
        exact=True,
        reason=f"Every label is right in all {len(search):,} reachable configurations.",
        margin=stepper.margin,
        configurations=len(search),
        bfloat16=stepper.relative_margin > _ROUNDING,
    )
