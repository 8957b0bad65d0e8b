"""What a push uploads: a folder from which a model, an adapter or a lens loads anywhere."""

import filecmp
import json
import shutil
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, repo_exists
from huggingface_hub.errors import HFValidationError
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from hf_state.automata import Automaton, certify
from hf_state.hub.cards import write_card
from hf_state.hub.provenance import own_tokenizer, recorded_settings
from hf_state.models.folders import (
    ADAPTER_CONFIG,
    CARD,
    GRAFTS_VARIANT,
    RESULTS,
    SHIM,
    TOKENIZER_FILES,
    weight_patterns,
)
from hf_state.models.integrity import check_model
from hf_state.models.loading import load_config, load_model
from hf_state.retrofit.config import RetrofitConfig

_CONFIG_FILES = ("config.json", "generation_config.json", f"{SHIM}.py")
_LENS_FILES = ("lexframe.safetensors", "tables.md", "tables.json")
_PIPELINES = {
    "TokenClassification": "token-classification",
    "SequenceClassification": "text-classification",
}


@dataclass(frozen=True, kw_only=True)
class Contents:
    """Fills the empty `folder` for `repo_id`. The other fields are those of `push_to_hub`."""

    folder: Path
    repo_id: str
    tokenizer: Any
    results: dict[str, Any] | None
    token: bool | str | None

    def add_model(self, model: Any, **options: Any) -> None:
        """`options` are those of its `save_pretrained`."""
        source, base = model.name_or_path, _base_of(model)
        if options.get("grafts_only") and not self._elsewhere(base):
            raise ValueError(
                "The base is not in another repository on the Hub, so nobody could load the "
                "grafts alone; push without grafts_only."
            )
        try:
            model.save_pretrained(self.folder, **options)
        finally:  # a new retrofit takes the name of the folder that it is saved in
            model.name_or_path = model.config.name_or_path = source
        self._add_tokenizer(model)
        if self.results is None and self._add_old_card(source):
            return
        self._add_card(model, base, "finetune")

    def add_adapter(self, adapted: Any) -> None:
        """A base that is only on this machine goes along, and the adapter points at the copy."""
        model = adapted.get_base_model() if hasattr(adapted, "get_base_model") else adapted
        if len(active := _active_adapters(adapted)) != 1:
            raise ValueError(f"{len(active)} adapters are active; choose one with `set_adapter`.")
        config = adapted.peft_config[active[0]]
        base = config.base_model_name_or_path
        if base and Path(base).is_dir():
            self._add_saved_model(Path(base))
            base = self.repo_id
        elif not self._on_hub(base):
            raise ValueError(
                f"The adapter's base {f'{base} cannot be found' if base else 'was never saved'}, "
                "so nobody could load it. Merge the adapter, and push the whole model."
            )
        if adapted is model:
            model.save_pretrained(self.folder / "adapter")
        else:
            adapted.save_pretrained(self.folder / "adapter", selected_adapters=active)
        # peft puts any adapter but "default" in a folder of its name, where no loader looks.
        for path in self.folder.glob("adapter/**/adapter_*.*"):
            path.replace(self.folder / path.name)
        shutil.rmtree(self.folder / "adapter")
        path = self.folder / ADAPTER_CONFIG
        saved = json.loads(path.read_text("utf-8")) | {"base_model_name_or_path": base}
        path.write_text(json.dumps(saved, indent=2), "utf-8")
        self._add_tokenizer(model)
        shown = ("peft_type", "r", "lora_alpha", "target_modules", "modules_to_save")
        base, relation = (
            (_base_of(model), "finetune") if base == self.repo_id else (base, "adapter")
        )
        self._add_card(model, base, relation, {name: saved.get(name) for name in shown})

    def add_lens(self, frame: Any) -> None:
        frame.save_pretrained(self.folder)
        model, tokenizer = frame._subject.inner, frame._subject.tokenizer
        self._add_tokenizer(model, tokenizer)
        settings = {"model": type(model).__name__, **recorded_settings(frame)}
        metadata: dict[str, Any] = {"library_name": "hf_state", "tags": ["hf_state", "lexframe"]}
        # A model with an adapter has the name of its base, which the lens would not load onto.
        name = None if hasattr(model, "peft_config") else model.name_or_path
        if self._elsewhere(name):
            metadata["base_model"] = name
        fields = {"settings": settings, "results": self.results, "beside": name == self.repo_id}
        write_card(self.folder, "lens", metadata, **fields)

    def add_folder(self, source: Path) -> None:
        """Only the files of a saved model or lens: the folder may hold anything else."""
        if (source / ADAPTER_CONFIG).exists():
            raise ValueError(f"{source} holds an adapter; load it, and push the loaded model.")
        if (source / _LENS_FILES[0]).is_file() and not (source / "config.json").exists():
            self._copy(source, (*_LENS_FILES, *TOKENIZER_FILES))
        else:
            self._add_saved_model(source)
        self._copy(source, (CARD, RESULTS))

    def _add_saved_model(self, source: Path) -> None:
        config = load_config(source)
        partial = isinstance(config, RetrofitConfig) and config.base_fingerprint
        if partial and not self._elsewhere(config.base_name_or_path):
            load_model(AutoModelForCausalLM, source).save_pretrained(self.folder)
        else:
            variant = GRAFTS_VARIANT if partial else None
            check_model(source, variant)
            self._copy(source, (*_CONFIG_FILES, *weight_patterns(variant)))
        self._copy(source, TOKENIZER_FILES)

    def _copy(self, source: Path, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            for path in source.glob(pattern):
                shutil.copyfile(path, self.folder / path.name)

    def _add_tokenizer(self, model: Any, known: Any = None) -> None:
        found = next((each for each in (self.tokenizer, known) if each is not None), None)
        if (found := own_tokenizer(model, self.token) if found is None else found) is not None:
            found.save_pretrained(self.folder)
        else:
            warnings.warn("No tokenizer was found to push; pass `tokenizer=`.", stacklevel=4)

    def _add_old_card(self, source: str) -> bool:
        """Keep the card and results that the model was loaded with, if they are still true."""
        card, config = (self._file(source, name) for name in (CARD, "config.json"))
        if not card or not config or "hf_state" not in (ModelCard.load(card).data.tags or ()):
            return False
        if _fields(config) != _fields(self.folder / "config.json"):
            return False
        for new in self.folder.glob("*.safetensors"):
            if not (old := self._file(source, new.name)) or not filecmp.cmp(old, new, False):
                return False
        for name in (CARD, RESULTS):
            if path := self._file(source, name):
                shutil.copyfile(path, self.folder / name)
        return True

    def _add_card(
        self, model: Any, base: str | None, relation: str, adapter: dict | None = None
    ) -> None:
        config, head = model.config, type(model).__name__.rpartition("For")[2]
        pipeline = "text-generation" if model.can_generate() else _PIPELINES.get(head)
        metadata: dict[str, Any] = {"pipeline_tag": pipeline, "tags": ["hf_state"]}
        if adapter:
            metadata["library_name"] = "peft"
        if self._elsewhere(base):
            metadata |= {"base_model": base, "base_model_relation": relation}
        saved = config.to_dict()
        shown = ("model_type", "hidden_size", "vocab_size", "mixers", "grafts", "window")
        task = saved.get("task") if head == "TokenClassification" else None
        write_card(
            self.folder,
            "model",
            metadata,
            saved=saved,
            adapter=adapter,
            architecture={"parameters": model.num_parameters()} | {n: saved.get(n) for n in shown},
            settings=recorded_settings(model),
            results=self.results,
            certificate=certify(model, Automaton.from_dict(task)) if task else None,
        )

    def _on_hub(self, name: str | None) -> bool:
        if not name or Path(name).exists():
            return False
        try:
            return repo_exists(name, token=self.token)
        except HFValidationError:  # a folder that has gone
            return False

    def _elsewhere(self, name: str | None) -> bool:
        return name != self.repo_id and self._on_hub(name)

    def _file(self, source: str, name: str) -> Path | None:
        """A file of the folder or repository that a model came from."""
        if not source or not (Path(source).is_dir() or self._on_hub(source)):
            return None
        found = cached_file(
            source,
            name,
            token=self.token,
            # Weights that are not in the cache are not those that were loaded.
            local_files_only=name.endswith(".safetensors"),
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return Path(found) if found else None


def _base_of(model: Any) -> str | None:
    grafted = isinstance(model.config, RetrofitConfig)
    return model.config.base_name_or_path if grafted else model.name_or_path


def _active_adapters(model: Any) -> list[str]:
    """A property in peft, and a method in transformers."""
    return model.active_adapters() if callable(model.active_adapters) else model.active_adapters


def _fields(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8")) | {"transformers_version": None}
