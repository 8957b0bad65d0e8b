"""`hf-state train nfsm`: a certified token classifier from a machine's labelled sequences."""

from pathlib import Path

import torch
from transformers.utils import logging

from hf_state.automata import Automaton
from hf_state.recipes.output import check_output_dir, saving, write_card
from hf_state.tasks import Sampler, build_tokenizer, load_task
from hf_state.training.exact import MAX_LENGTH, MAX_STEPS, Outcome, RuleName, learn_machine
from hf_state.training.tabular import leads, mixer_of

_TEST_ROWS, _TEST_LENGTH = 16, 1000


def train_nfsm(
    *,
    task: str,
    output_dir: Path,
    seed: int = 0,
    max_steps: int = MAX_STEPS,
    max_length: int = MAX_LENGTH,
    rule: RuleName = "auto",
    overwrite: bool = False,
) -> int:
    """Train a one-layer NFSM on a task's output labels until it is right at every length.

    The exit status is 0 with a certificate. If the steps run out first it is 1, and the best model
    is saved with its counterexample.

    Args:
        task: cups, parity, z16, s3, s4-swaps, s5-swaps, or an automaton file (.json or .att).
        output_dir: Where to save the model, its tokenizer and its card.
        seed: Seed of the weights and the data.
        max_steps: Optimiser steps in all, restarts included.
        max_length: No training sequence is longer.
        rule: How the tables learn. `auto` gives the two rules turns.
        overwrite: Replace a model that is already in the folder.
    """
    target = load_task(task)
    check_output_dir(output_dir, overwrite)
    outcome = learn_machine(
        target, rule=rule, seed=seed, max_steps=max_steps, max_length=max_length, progress=True
    )
    summary = (
        f"Trained for {_count(outcome.steps, 'step')} in {_count(outcome.attempts, 'attempt')}, "
        f"on output labels only, at lengths up to {outcome.length}. "
        f"The {outcome.rule} rule gave this model."
    )
    print(summary, outcome.certificate, sep="\n")
    logging.disable_progress_bar()
    with saving(output_dir, overwrite) as folder:
        outcome.model.save_pretrained(folder)
        build_tokenizer(target.symbols).save_pretrained(folder)
        _write_card(folder, Path(task).name, target, outcome, summary, seed)
    print(f"Saved in {output_dir}.")
    if not outcome.certificate:
        print("The steps ran out before the model was certified; raise --max_steps.")
    return 0 if outcome.certificate else 1


def _write_card(
    folder: Path, task: str, target: Automaton, outcome: Outcome, summary: str, seed: int
) -> None:
    test = Sampler(target, seed=seed).covering(_TEST_ROWS, _TEST_LENGTH)
    right = leads(outcome.model, torch.from_numpy(test.ids), torch.from_numpy(test.labels)) > 0
    write_card(
        folder,
        "nfsm",
        {"pipeline_tag": "token-classification", "tags": ["hf_state", "nfsm", "state-tracking"]},
        task=task,
        target=target,
        certificate=outcome.certificate,
        summary=summary,
        seed=seed,
        heads=mixer_of(outcome.model).sizes,
        right=right,
        example=" ".join(target.symbols[i] for i in test.ids[0, :4]),
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
