"""What steering and overwriting share: a change to the real model that can be put on and off."""

from abc import ABC, abstractmethod
from contextlib import ExitStack


class Intervention(ABC):
    """Acts within a `with` block, and may be entered again after it."""

    _undo: ExitStack | None = None

    @abstractmethod
    def _attach(self, undo: ExitStack) -> None:
        """Make the change, and put what takes it back on `undo`."""

    def __enter__(self) -> None:
        if self._undo is not None:
            raise ValueError("This context is open already; leave it before entering it again.")
        with ExitStack() as undo:
            self._attach(undo)
            self._undo = undo.pop_all()

    def __exit__(self, *_: object) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()
