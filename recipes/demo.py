"""`python -m hf_state.recipes.demo`: from nothing to a model that is right at step 1,000,000."""

import sys
from itertools import count
from pathlib import Path

from transformers import AutoModelForTokenClassification, AutoTokenizer

from hf_state.automata import extract
from hf_state.recipes.nfsm import train_nfsm
from hf_state.tasks.catalog import load_task
from hf_state.tasks.evaluation import evaluate_lengths

STEPS = 1_000_000
QUESTION = "swap12 swap13 swap23 swap12"


def main() -> int:
    """Train `cups` into the first free folder under runs/, then reload it and put it to work."""
    folder = next(path for n in count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    print("1. Three cups trade places, with a ball under cup 1. Learn where the ball is.")
    if status := train_nfsm(task="cups", output_dir=folder):
        return status

    print(
        "\n2. Reload through AutoModelForTokenClassification, and read the machine in the weights."
    )
    model = AutoModelForTokenClassification.from_pretrained(folder)
    print(extract(model))

    print(f"\n3. Run one sequence of {STEPS:,} swaps.")
    report = evaluate_lengths(model, load_task("cups"), max_length=STEPS, progress=True)
    failure = report["first_failing_length"]
    print("No error." if failure is None else f"The first error is at step {failure:,}.")

    print("\n4. Ask it.")
    inputs = AutoTokenizer.from_pretrained(folder)(QUESTION, return_tensors="pt")
    answers = model(**inputs).logits[0].argmax(dim=-1).tolist()
    for swap, answer in zip(QUESTION.split(), answers, strict=True):
        print(f"After {swap} the ball is under cup {model.config.id2label[answer]}.")
    return 0 if failure is None else 1


if __name__ == "__main__":
    sys.exit(main())
