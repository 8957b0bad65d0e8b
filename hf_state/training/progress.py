"""What a Trainer shows of its work, in place of its dicts."""

import sys
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback


class Progress(TrainerCallback):
    """A bar, and a line for each loss that is logged. Both go to stderr, from the first process."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._bar = tqdm(disable=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(
            desc=self._title,
            initial=state.global_step,
            total=state.max_steps,
            unit="step",
            leave=False,
            disable=args.disable_tqdm or not state.is_world_process_zero,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            where = f"{self._title}, step {state.global_step:,} of {state.max_steps:,}"
            tqdm.write(f"{where}: loss {logs['loss']:.4g}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
