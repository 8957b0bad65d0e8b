"""`push_to_hub`: one commit that leaves a repository loadable, and its card true."""

import os
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from transformers import PreTrainedModel

from hf_state.hub.cards import updated_card
from hf_state.hub.contents import Contents
from hf_state.models.folders import ADAPTER_CONFIG, CARD, MODEL_FILES, RESULTS
from hf_state.retrofit.config import RetrofitConfig


def push_to_hub(
    model: Any,
    repo_id: str,
    *,
    tokenizer: Any = None,
    results: dict[str, Any] | None = None,
    grafts_only: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    max_shard_size: int | str | None = None,
    tags: list[str] | str | None = None,
) -> CommitInfo | None:
    """Upload all that is needed to load a model, an adapter or a lens again, with a card.

    Our models and `LexFrame` have this as a method. A `PeftModel`'s own method is peft's, which
    uploads the adapter's two files alone, so pass that to this function.

    Args:
        model: A model, with or without an adapter; a `LexFrame`; or the folder of a finished run.
        repo_id: The repository, which is created if need be.
        tokenizer: By default the one that it was trained with, or saved with it or its base.
        results: What you have measured, by name, for the card.
        grafts_only: Leave out a retrofit's backbone, which must then be on the Hub.
        commit_message: The commit's summary.
        commit_description: The rest of its message.
        private: Whether a new repository is private.
        token: By default the one that `hf auth login` saved.
        revision: The branch, which is created if need be.
        create_pr: Open a pull request in place of committing.
        max_shard_size: Of a model's weight files, such as "5GB".
        tags: More tags for the card.

    Returns:
        The commit. Of several processes only the first uploads, and the others get None.
    """
    kind = _kind(model)
    if grafts_only and not (kind == "model" and isinstance(model.config, RetrofitConfig)):
        raise ValueError("grafts_only is for a retrofit with no adapter.")
    if kind == "folder" and (tokenizer is not None or results or max_shard_size):
        raise ValueError("A folder is pushed as it is; load the model to change what is uploaded.")
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        return None
    tags = [tags] if isinstance(tags, str) else list(tags or ())
    tags += getattr(model, "model_tags", None) or ()
    api = HfApi(token=token, library_name="hf_state")
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        contents = Contents(
            folder=folder, repo_id=repo_id, tokenizer=tokenizer, results=results, token=token
        )
        if kind == "model":
            options = {"grafts_only": grafts_only, "max_shard_size": max_shard_size}
            contents.add_model(model, **{name: value for name, value in options.items() if value})
        elif kind == "folder":
            contents.add_folder(Path(model))
        else:
            (contents.add_adapter if kind == "adapter" else contents.add_lens)(model)
        if revision and not create_pr and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        commit = api.create_commit(
            repo_id,
            _operations(api, folder, repo_id, revision, tags),
            commit_message=commit_message or f"Upload {_section(folder)}",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )
    if kind == "model" and revision in (None, "main") and not create_pr:
        # An adapter that is added later will point here.
        model.name_or_path = model.config.name_or_path = repo_id
    return commit


def _kind(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        if not Path(model).is_dir():
            raise FileNotFoundError(f"There is no folder {model} to push.")
        return "folder"
    if getattr(model, "peft_config", None):
        return "adapter"
    if isinstance(model, PreTrainedModel):
        return "model"
    if hasattr(model, "read_all") and hasattr(model, "save_pretrained"):
        return "lens"
    raise ValueError(f"Cannot push a {type(model).__name__}; give a model, a LexFrame or a folder.")


def _section(folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        return "adapter"
    return "model" if (folder / "config.json").exists() else "lens"


def _operations(
    api: HfApi, folder: Path, repo_id: str, revision: str | None, tags: list[str]
) -> list[CommitOperationAdd | CommitOperationDelete]:
    """Add the folder's files. A whole model also removes what is left of the one before it."""
    there = api.list_repo_files(repo_id, revision=revision)
    whole = (folder / "config.json").exists()
    if (folder / CARD).exists():
        old, new = ModelCard("---\n{}\n---\n"), ModelCard.load(folder / CARD)
        if CARD in there:
            old = ModelCard.load(api.hf_hub_download(repo_id, CARD, revision=revision))
        new.data.tags = [*(new.data.tags or ()), *tags]
        updated_card(old, new, _section(folder), alone=whole).save(folder / CARD)
    files = {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*")) if p.is_file()}
    stale = [
        name
        for name in there
        if whole and name not in files and "/" not in name
        if any(fnmatch(name, pattern) for pattern in (*MODEL_FILES, RESULTS))
    ]
    return [
        *(CommitOperationDelete(name) for name in stale),
        *(CommitOperationAdd(name, path) for name, path in files.items()),
    ]
