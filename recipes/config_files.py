"""Reading a run's config: a shipped one by name, or a user's YAML file."""

from collections.abc import Collection
from importlib import resources
from pathlib import Path
from typing import Any

import yaml


def shipped_configs() -> dict[str, str]:
    """The text of each shipped config, by name."""
    files = sorted(resources.files("hf_state.configs").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".yaml"): file.read_text(encoding="utf-8")
        for file in files
        if file.name.endswith(".yaml")
    }


def config_choices() -> str:
    return f"one of {', '.join(shipped_configs())}, or the path of a YAML file"


def read_config(config: str, recipes: Collection[str]) -> dict[str, Any]:
    """The fields of a shipped config or a YAML file, with a `recipe` that is among these."""
    shipped = shipped_configs()
    if config not in shipped and not Path(config).is_file():
        raise ValueError(f"Unknown config {config!r}; give {config_choices()}.")
    try:
        fields = yaml.safe_load(shipped.get(config) or Path(config).read_text(encoding="utf-8-sig"))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{config}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, UnicodeError):
        raise ValueError(f"{config} is not UTF-8 text; save it as UTF-8.") from None
    if not isinstance(fields, dict) or str(fields.get("recipe")) not in recipes:
        raise ValueError(f"{config} needs a line `recipe: NAME`, with one of {', '.join(recipes)}.")
    return fields
