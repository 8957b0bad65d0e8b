"""What a value in a config or a flag means, given the type of its field."""

import math
import re
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from hf_state.reading import described

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Not 007, which only a field of numbers takes for one.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9_]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    list: "a list such as [a, b]",
    dict: "fields of its own",
}
# With these, transformers fetches or imports what the value names, unpickles it, or uploads.
_REFUSED = re.compile(
    r"_?(attn|experts)_implementation\w*|quantization_config|auto_map|trust_remote_code"
    r"|transformers_weights|deepspeed|resume_from_checkpoint|use_liger_kernel"
    r"|push_to_hub|(hub|trackio)_\w+"
)
# transformers looks a dtype up in `torch`, where other names import submodules.
_DTYPE = Literal["float32", "bfloat16", "float16", "float64"] | None


def typed(value: Any, hint: Any, name: str) -> Any:
    """`value` as the type `hint`, or as one of a tuple of types.

    A dataclass, or a dict of types, stands for a dict with those fields and any others.
    """
    options = _options(hint)
    kinds = {_kind(option): option for option in options}
    if isinstance(value, dict) and kinds.keys() & {dict, Any}:
        if key := next(filter(_REFUSED.fullmatch, value), None):
            raise ValueError(
                f"{place_of(key)}{name}.{key} is refused: a config's fields may not load code "
                "by name, or upload."
            )
        return {str(k): typed(v, part_type(hint, k), f"{name}.{k}") for k, v in value.items()}
    if isinstance(value, list | tuple) and kinds.keys() & {list, Any}:
        items = [typed(item, part_type(hint, i), f"{name}.{i}") for i, item in enumerate(value)]
        return tuple(items) if get_origin(kinds.get(list)) is tuple else items
    if not isinstance(value, str | dict | list | tuple):
        return value
    if isinstance(value, str):
        quoted = getattr(value, "quoted", False)
        if not quoted and value in _NULLS and kinds.keys() & {NoneType, Any}:
            return None
        if not quoted and not value:
            raise ValueError(f"{place_of(value)}--{name} needs a value.")
        if Any in kinds:
            return str(value) if quoted else _untyped(str(value))
        # Text fits anything, so it comes last.
        for option in sorted(options, key=lambda option: option is str):
            with suppress(ValueError, LookupError, ArithmeticError):
                return _scalar(str(value), option)
        if kinds.keys() - {NoneType} == {list}:
            return typed([value], hint, name)
    expected = " or ".join(_expected(option) for option in options if option is not NoneType)
    raise ValueError(
        f"{place_of(value)}Bad value for {name}: Expected {expected}, not {described(value)}."
    )


def part_type(hint: Any, key: str | int) -> Any:
    """The type of one entry of a dict, or of one item of a list."""
    if key in ("dtype", "torch_dtype"):
        return _DTYPE
    for option in _options(hint):
        if _kind(option) is list and str(key).isdigit():
            return next(iter(get_args(option)), Any)
        if is_dataclass(option):
            option = {field.name: field.type for field in fields(option)}
        if isinstance(option, dict):
            return option.get(key, Any)
        if get_origin(option) is dict:
            return get_args(option)[1]
    return Any


def holds_text(hint: Any) -> bool:
    return {_kind(option) for option in _options(hint)} <= {str, Path, NoneType}


def place_of(value: Any) -> str:
    """The file and the line where a value starts, to open a message with."""
    if isinstance(value, dict | list) and value:
        return place_of(next(iter(value)))
    return getattr(value, "place", "")


def _options(hint: Any) -> tuple[Any, ...]:
    if isinstance(hint, tuple):
        return hint
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _kind(option: Any) -> Any:
    """One of `_KINDS`, `Literal` or `NoneType`. Of any other type, its owner is the judge."""
    if isinstance(option, dict) or is_dataclass(option):
        return dict
    kind = get_origin(option) or option
    if isinstance(kind, type) and issubclass(kind, str):
        return str
    return list if kind is tuple else kind if kind in (*_KINDS, Literal, NoneType) else Any


def _expected(option: Any) -> str:
    if _kind(option) is Literal:
        return f"one of {', '.join(map(str, get_args(option)))}"
    return _KINDS[_kind(option)]


def _scalar(text: str, option: Any) -> Any:
    kind = _kind(option)
    if kind is Literal:
        return {str(choice).lower(): choice for choice in get_args(option)}[text.lower()]
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is float and math.isfinite(float(text)):
        return float(text)
    if kind is int and math.isfinite(float(text)) and Decimal(text) == int(Decimal(text)):
        return int(Decimal(text))
    if kind is Path:
        return Path(text).expanduser() if text.startswith("~/") else Path(text)
    if kind is str:
        return text
    raise ValueError(text)


def _untyped(text: str) -> Any:
    """For the options of a model or a graft, whose classes check them. 1e3 is a whole number."""
    if _NUMBER.fullmatch(text):
        for kind in (float,) if "." in text and "e" not in text.lower() else (int, float):
            with suppress(ValueError):
                return _scalar(text, kind)
    return _BOOLEANS.get(text.lower(), text)
