"""A frame's calibration on disk: one safetensors file, kept apart from the model."""

import os
import tempfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers.utils import cached_file

from hf_state.lens.regression import Affine

FILE_NAME = "lexframe.safetensors"
FORMAT_VERSION = 1


def save_estimates(folder: Path, estimates: dict[str, Affine], fingerprint: str) -> None:
    """Tensors are named `SITE/PART`. A failure leaves an earlier file as it was."""
    tensors = {
        f"{name}/{part}": tensor
        for name, estimate in estimates.items()
        for part, tensor in estimate._asdict().items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        metadata = {"format_version": str(FORMAT_VERSION), "fingerprint": fingerprint}
        save_file(tensors, Path(scratch, FILE_NAME), metadata)
        Path(scratch, FILE_NAME).replace(folder / FILE_NAME)


def load_estimates(folder: str | os.PathLike) -> tuple[dict[str, Affine], str]:
    """The estimates and the fingerprint, from a folder or a repository on the Hub."""
    if Path(folder).is_dir() or isinstance(folder, os.PathLike) or Path(folder).is_absolute():
        path = str(Path(folder, FILE_NAME))
        if not Path(path).is_file():
            raise FileNotFoundError(f"{folder} holds no LexFrame: it has no {FILE_NAME}.")
    else:
        path = str(cached_file(folder, FILE_NAME))
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {version}, and this release of hf_state reads up "
                    f"to {FORMAT_VERSION}. Upgrade hf_state to load it."
                )
            names = {key.rpartition("/")[0] for key in file.keys()}  # noqa: SIM118
            estimates = {
                name: Affine(*(file.get_tensor(f"{name}/{part}") for part in Affine._fields))
                for name in names
            }
            return estimates, metadata["fingerprint"]
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"{path} is damaged ({error}); fit the frame again.") from None
