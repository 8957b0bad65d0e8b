"""Training an NFSM on a target's labelled sequences until it is certified."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from hf_state.automata.automaton import Automaton
from hf_state.automata.certification import Certificate, certify
from hf_state.automata.search import Search
from hf_state.automata.stepper import CannotSay, Stepper
from hf_state.mixers.nfsm import MAX_STATES
from hf_state.training.curriculum import Curriculum
from hf_state.training.likelihood import Likelihood
from hf_state.training.rule import Rule, StraightThrough
from hf_state.training.tabular import harden, leads, mixer_of, prune

RuleName = Literal["auto", "straight-through", "likelihood"]

MAX_STEPS, MAX_LENGTH, MAX_SYMBOLS = 20_000, 64, 512
# The least lead of any decision at which training stops. bfloat16 moves a logit by about 0.1.
MARGIN = 1.0
_CHECK_EVERY, _PROBE_TOKENS, _COUNTEREXAMPLES = 50, 2048, 128
_STRAIGHT_THROUGH_STEPS, _LIKELIHOOD_STEPS = 300, 6000


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The best model of a run.

    Attributes:
        rule: The rule that trained it.
        length: The longest sequences that it was trained on.
        accuracy: Its share of right labels on a fresh batch of that length.
        steps: Of the whole run, restarts included.
        attempts: How many models were started.
    """

    model: PreTrainedModel
    certificate: Certificate
    rule: str
    length: int
    accuracy: float
    steps: int = 0
    attempts: int = 0

    @property
    def finished(self) -> bool:
        return bool(self.certificate) and (self.certificate.margin or 0) >= MARGIN


def learn_machine(
    target: Automaton,
    *,
    rule: RuleName = "auto",
    seed: int = 0,
    max_steps: int = MAX_STEPS,
    max_length: int = MAX_LENGTH,
    progress: bool = False,
) -> Outcome:
    """Train fresh models, one after another, until one is certified or `max_steps` are spent.

    The model sees only sequences of symbols and their output labels. It trains on one CPU thread:
    its tensors are too small to gain from more, and a seed then always gives the same weights.
    """
    _check_options(target, rule, seed, max_steps, max_length)
    bar = tqdm(total=max_steps, unit="step", leave=False, mininterval=0.5, disable=not progress)
    watcher, plans = _Watcher(target, bar), _plans(target, rule)
    with bar, _one_thread(), tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(seed)
        while watcher.steps < max_steps and not (watcher.best and watcher.best.finished):
            build, steps = next(plans)
            attempt_seed = int(torch.randint(2**31, ()))
            watcher.begin(build(), Curriculum(target, max_length=max_length, seed=attempt_seed))
            _RuleTrainer(
                watcher, min(steps, max_steps - watcher.steps), attempt_seed, scratch
            ).train()
    assert watcher.best is not None
    watcher.best.model.requires_grad_(True)
    return replace(watcher.best, steps=watcher.steps, attempts=watcher.attempts)


def _check_options(target: Automaton, rule: str, seed: int, steps: int, length: int) -> None:
    for name, value in (("max_steps", steps), ("max_length", length)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}.")
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    if rule not in ("auto", StraightThrough.name, Likelihood.name):
        raise ValueError(f"Unknown rule {rule!r}; use auto, straight-through or likelihood.")
    if len(target.symbols) > MAX_SYMBOLS:
        raise ValueError(
            f"The task has {len(target.symbols):,} symbols, and the limit is {MAX_SYMBOLS}; "
            "use fewer."
        )
    if rule == Likelihood.name and len(target.labels) > MAX_STATES:
        raise ValueError(
            f"The likelihood rule needs a state for each of {len(target.labels):,} labels, and a "
            f"head has at most {MAX_STATES}; use the straight-through rule."
        )


def _plans(target: Automaton, rule: RuleName) -> Iterator[tuple[Callable[[], Rule], int]]:
    """Each attempt's rule and its steps. The rules take turns, with larger models and more time."""
    labels = len(target.labels)
    for turn in count(1):
        if rule != Likelihood.name:
            yield (
                partial(StraightThrough, target, 12 * min(turn, 3)),
                _STRAIGHT_THROUGH_STEPS * turn,
            )
        if rule != StraightThrough.name and labels <= MAX_STATES:
            states = min(max(64, 2 * labels) + 32 * (turn - 1), MAX_STATES)
            yield partial(Likelihood, target, states), _LIKELIHOOD_STEPS * turn


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Watcher(TrainerCallback):
    """Follows a run across its attempts: shows progress, certifies, and keeps the best model."""

    def __init__(self, target: Automaton, bar: tqdm) -> None:
        self._target, self._bar = target, bar
        # Heads that only remember recent symbols multiply the configurations almost without end.
        self._bound = 2000 + 20 * len(target.states)
        self.best: Outcome | None = None
        self.steps = self.attempts = 0

    def begin(self, rule: Rule, curriculum: Curriculum) -> None:
        self.rule, self.curriculum = rule, curriculum
        self.attempts += 1
        self._bar.set_description(f"Attempt {self.attempts}, {rule.name}", refresh=False)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.steps += 1
        accuracy = f"{self.curriculum.accuracy:.3f}"
        self._bar.set_postfix(length=self.curriculum.length, accuracy=accuracy, refresh=False)
        self._bar.update()
        if state.global_step % _CHECK_EVERY == 0 or state.global_step == state.max_steps:
            outcome = self._examine()
            self.best = max(outcome, self.best or outcome, key=_merit)
            control.should_training_stop |= outcome.finished
            if outcome.certificate.counterexample:
                self.curriculum.replay(_counterexamples(outcome.model, self._target, self._bound))
        self.rule.after_step(state.global_step)

    def _examine(self) -> Outcome:
        """Certify a hardened and pruned copy. Training goes on with every head."""
        model, probe = copy.deepcopy(self.rule.model).eval(), self.curriculum.draw(_PROBE_TOKENS)
        harden(model, 2 * MARGIN)
        lead = leads(model, **probe)
        if lead.min() >= MARGIN:
            model = prune(model, **probe, lead=MARGIN)
        return Outcome(
            model=model,
            certificate=certify(model, self._target, max_configurations=self._bound),
            rule=self.rule.name,
            length=self.curriculum.length,
            accuracy=float((lead > 0).float().mean()),
        )


@torch.no_grad()
def _counterexamples(model: PreTrainedModel, target: Automaton, bound: int) -> list[list[int]]:
    """A sample of the shortest inputs whose last label is wrong. One alone teaches too little."""
    stepper = Stepper(model, [mixer_of(model)], np.arange(len(target.symbols)))
    search, wrong = Search(stepper, target.table, target.start, bound), []
    with suppress(CannotSay):
        for arcs in search.expand(progress=False):
            errors = np.argwhere(arcs.labels != target.outputs[arcs.companions]).tolist()
            wrong += [(arcs.first + row, symbol) for row, symbol in errors]
            if len(wrong) >= 4 * _COUNTEREXAMPLES:
                break
    chosen = [wrong[i] for i in torch.randperm(len(wrong))[:_COUNTEREXAMPLES].tolist()]
    return [[*search.path(pair), symbol] for pair, symbol in chosen]


def _merit(outcome: Outcome) -> tuple[bool, float, float]:
    """Exact with the widest margin, or else right for the longest."""
    result = outcome.certificate
    if result.exact:
        return True, result.margin or 0, outcome.accuracy
    return False, len(result.counterexample or ()), outcome.accuracy


class _RuleTrainer(Trainer):
    """One attempt: the watcher's rule gives the loss, and its curriculum the batches."""

    def __init__(self, watcher: _Watcher, steps: int, seed: int, scratch: str) -> None:
        self._rule, self._curriculum = watcher.rule, watcher.curriculum
        args = TrainingArguments(
            output_dir=scratch,
            max_steps=steps,
            seed=seed,
            use_cpu=True,
            use_cache=True,
            lr_scheduler_type="constant",
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        super().__init__(
            self._rule.model,
            args,
            train_dataset=self._curriculum,
            optimizers=(self._rule.optimizer, None),
            callbacks=[watcher],
        )
        self.remove_callback(PrinterCallback)

    def get_train_dataloader(self) -> DataLoader:
        """The curriculum makes whole batches, and only when asked, since each follows the last."""
        return DataLoader(self._curriculum, batch_size=None)

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        loss, accuracy = self._rule.loss(**inputs)
        self._curriculum.record(accuracy)
        return loss
