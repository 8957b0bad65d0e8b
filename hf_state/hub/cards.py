"""Model cards: filling in a template, and putting the result into a card that is on the Hub."""

import json
import re
from importlib import resources
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from jinja2 import Environment, FunctionLoader

from hf_state.models.folders import CARD

_BEGIN = "<!-- hf_state: each push rewrites the {} section, from here to its end mark. -->"
_END = "<!-- hf_state: end of the {} section. -->"
# What describes the weights. Other metadata, such as a licence, is the owner's.
_OURS = ("library_name", "pipeline_tag", "base_model", "base_model_relation")


def write_card(folder: Path, template: str, metadata: dict[str, Any], **fields: Any) -> None:
    """Fill `model_cards/TEMPLATE.md.jinja` into README.md, after the rest of `folder` is saved.

    A template puts users' text only in code blocks, through `quoted`, where it is not markup.
    Besides `fields`, it sees the `metadata`, and the model's config as `saved`.
    """
    templates = resources.files("hf_state.model_cards")
    loader = FunctionLoader(lambda name: (templates / f"{name}.md.jinja").read_text("utf-8"))
    environment = Environment(loader=loader)
    environment.filters["quoted"] = repr
    config = folder / "config.json"
    fields.setdefault("saved", json.loads(config.read_text("utf-8")) if config.exists() else {})
    text = environment.get_template(template).render(
        metadata=ModelCardData(**{"library_name": "transformers", **metadata}),
        has_tokenizer=(folder / "tokenizer_config.json").exists(),
        **fields,
    )
    ModelCard(re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n").save(folder / CARD)


def updated_card(old: ModelCard, new: ModelCard, section: str, *, alone: bool) -> ModelCard:
    """`old` with `new` as one of its sections, and whatever its owner wrote around them.

    Args:
        old: The card that a repository has.
        new: The card of what is being pushed.
        section: "model", "adapter" or "lens". One repository can hold all three.
        alone: Whether the push replaces the repository's model, and with it any adapter.
    """
    # A card that came from the Hub has its marks, and the sections of its old neighbours.
    own = _section(section).search(new.text)
    marked = "\n\n".join([_BEGIN.format(section), new.text.strip(), _END.format(section)])
    part = own[0] if own else marked
    text, found = _section(section).subn(lambda _: part, old.text, count=1)
    if not found:
        text = f"{text.rstrip()}\n\n{part}"
    before, after = old.data.to_dict(), new.data.to_dict()
    if alone:
        text = _section("adapter" if section == "model" else "model").sub("", text)
        before = {key: value for key, value in before.items() if key not in _OURS}
    tags = [*before.get("tags", []), *after.get("tags", [])]
    data = ModelCardData(**{**after, **before, "tags": list(dict.fromkeys(tags))})
    return ModelCard(f"---\n{data}\n---\n\n{text.strip()}\n")


def _section(name: str) -> re.Pattern[str]:
    begin, end = (re.escape(mark.format(name)) for mark in (_BEGIN, _END))
    return re.compile(rf"^{begin}\r?$.*?^{end}", re.MULTILINE | re.DOTALL)
