"""Saving into a user's folder: checked before the work, and written all at once after it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hf_state.hub.cards import write_card as write_card
from hf_state.models.folders import CARD, MODEL_FILES, RESULTS, TOKENIZER_FILES

_MODEL_FILES = (*MODEL_FILES, *TOKENIZER_FILES, CARD, RESULTS)


def check_output_dir(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that `saving` would fail on. This leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is not a folder; choose another --output_dir.")
    if (taken := _model_files(folder)) and not overwrite:
        held = "a model" if (folder / "config.json").exists() else taken[0].name
        raise FileExistsError(
            f"{folder} already holds {held}; choose another --output_dir, or pass --overwrite."
        )
    try:
        tempfile.TemporaryDirectory(dir=nearest).cleanup()
    except OSError as error:
        raise PermissionError(
            f"Cannot write in {nearest} ({error.strerror}); choose another --output_dir."
        ) from None


@contextmanager
def saving(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder to save into, whose files replace the model in `folder` if all goes well.

    Any failure leaves the previous model as it was. Files that are no part of a model stay.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        yield new
        names = sorted(path.name for path in new.iterdir())
        taken = {*_model_files(folder), *filter(os.path.lexists, map(folder.joinpath, names))}
        if taken and not overwrite:
            # Another run has finished here since the check, and both results are worth keeping.
            spare = new.replace(tempfile.mkdtemp(dir=folder, prefix="model-"))
            raise FileExistsError(f"{min(taken)} is in the way, so the model was saved in {spare}.")
        moves = [(path, old / path.name) for path in taken]
        moves += [(new / name, folder / name) for name in names]
        with ExitStack() as undo:
            for source, destination in moves:
                undo.callback(_move_back, source, destination)
                source.replace(destination)
            undo.pop_all()


def public_name(source: str) -> str:
    """A card may be published, so it leaves out the folders above a local file."""
    return Path(source).resolve().name if Path(source).exists() else source


def _model_files(folder: Path) -> list[Path]:
    return [path for pattern in _MODEL_FILES for path in folder.glob(pattern)]


def _move_back(source: Path, destination: Path) -> None:
    if not os.path.lexists(source):
        destination.replace(source)
