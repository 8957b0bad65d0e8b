"""A typed function's arguments, from a config's fields and the flags that override them.

Its positional parameters become positional arguments, its keyword-only ones become flags, and its
docstring becomes the help.
"""

import inspect
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from typing import Any, NoReturn, get_args

import docstring_parser
import jsonargparse
from jsonargparse import ActionYesNo

# jsonargparse words its type errors for programmers.
_PLAINER = {
    r"<class '(?:\w+\.)*(\w+)'>": r"\1",
    r"Does not validate against any of the Union subtypes.*? Errors: - ": "",
    r"\.? - Expected a NoneType Given value type: \w+ Given value:": ". Got value:",
    r'Parser key "(.*?)":': r"Bad value for \1:",
    r"Expected a int": "Expected a whole number",
}


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = " ".join(message.split())
        for pattern, plain in _PLAINER.items():
            message = re.sub(pattern, plain, message)
        raise ValueError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def parse_arguments(
    functions: Sequence[Callable[..., Any]], command: str, flags: list[str], fields: dict[str, Any]
) -> list[dict[str, Any]]:
    """The arguments of each function. The first one's docstring describes the command."""
    # jsonargparse would otherwise import whatever a `class_path` field names. It finds the
    # dataclasses in a list by the same route, so our own package stays open.
    jsonargparse.set_parsing_settings(
        import_path_denylist=["*"], import_path_allowlist=["hf_state"]
    )
    signatures = [inspect.signature(function, eval_str=True).parameters for function in functions]
    parameters = dict(ChainMap(*reversed(signatures)))
    parser = _parser(
        command, [function.__doc__ or "" for function in functions], parameters.values()
    )
    for name, value in fields.items():
        if name not in parameters:
            parser.error(f"The config has an unknown field {name!r}")
        if is_dataclass(parameters[name].annotation) and not isinstance(value, dict):
            parser.error(f"The config's {name!r} must hold fields of its own")
    if fields:
        parser.set_defaults(dict(parser.parse_object(fields).items()))
    arguments = parser.instantiate(parser.parse_args(flags))
    for name, parameter in parameters.items():
        if arguments[name] is None and type(None) not in get_args(parameter.annotation):
            parser.error(f"--{name} needs a value")
    return [{name: arguments[name] for name in signature} for signature in signatures]


def _parser(
    command: str, docstrings: list[str], parameters: Iterable[inspect.Parameter]
) -> _Parser:
    parsed = [docstring_parser.parse(docstring) for docstring in docstrings]
    helps = {entry.arg_name: entry.description for part in parsed for entry in part.params}
    parser = _Parser(
        prog=f"hf-state {command}", description=parsed[0].description, allow_abbrev=False
    )
    for parameter in parameters:
        name, kind, default = parameter.name, parameter.annotation, parameter.default
        text = helps.get(name) or ""
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(name, type=kind, help=text)
        elif default is parameter.empty:
            # Not `required`, since either the config or a flag may give it.
            parser.add_argument(f"--{name}", type=kind, help=f"{text} Required.")
        elif kind is bool:
            parser.add_argument(f"--{name}", action=ActionYesNo, default=default, help=text)
        else:
            parser.add_argument(f"--{name}", type=kind, default=default, help=text)
    return parser
