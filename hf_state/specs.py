"""Frozen dataclasses that name a part of a model and serialise into `config.json`."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Self, get_type_hints

from huggingface_hub.dataclasses import type_validator


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Options of one part. Each family of parts keeps a `registry` of its members by `kind`."""

    kind: ClassVar[str]
    registry: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is None:
            return
        taken = cls.registry.get(kind, cls)
        # A notebook cell that runs twice defines the same class twice.
        if (taken.__module__, taken.__name__) != (cls.__module__, cls.__name__):
            raise ValueError(f"The name {kind!r} is taken by {taken.__name__}; choose another.")
        cls.kind = kind
        cls.registry[kind] = cls

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for field in fields(self):
            value, hint = getattr(self, field.name), hints[field.name]
            # YAML and JSON writers drop the point of a whole float.
            if type(value) is int and hint in (float, float | None):
                object.__setattr__(self, field.name, float(value))
            type_validator(f"{type(self).__name__}.{field.name}", getattr(self, field.name), hint)

    def require_at_least(self, least: float, *names: str) -> None:
        """Refuse a field below `least`. A field that is None passes."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not value >= least:
                raise ValueError(
                    f"{type(self).__name__}.{name} must be at least {least}, not {value}."
                )

    def to_dict(self) -> dict[str, Any]:
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        nested = {name: v.to_dict() for name, v in options.items() if isinstance(v, Spec)}
        return {"type": self.kind, **options, **nested}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Rebuild a spec. `type` is looked up among registered names and never imported."""
        options = dict(saved)
        kind = options.pop("type", None)
        if kind not in cls.registry:
            raise ValueError(
                f"Unknown type {kind!r}; choose from {', '.join(sorted(cls.registry))}, "
                "or first import the code that registers it."
            )
        member = cls.registry[kind]
        known = {field.name: field for field in fields(member)}
        if unknown := sorted(options.keys() - known.keys()):
            raise ValueError(
                f"{member.__name__} has no option {unknown[0]!r}; it has {', '.join(known)}."
            )
        for name, field in known.items():
            if name not in options and field.default is field.default_factory is MISSING:
                raise ValueError(f"{member.__name__} needs the option {name!r}.")
        return member(**options)
