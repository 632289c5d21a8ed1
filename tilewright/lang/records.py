"""`record`: a dataclass that is cheap to define, for the compiler's own immutable values.

`dataclass(frozen=True)` compiles six methods for each class, which for the compiler's many classes would be a fifth of
the time of `tile check`. A record compiles only `__init__` and shares the rest. Only mypy keeps its fields from being
assigned, so a public class is a frozen dataclass instead.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def identity_record(cls: type[_T]) -> type[_T]:
    """An immutable dataclass that compares and hashes by identity."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # `dataclass` would take its time to make one up
    if "__repr__" not in vars(cls):
        cls.__repr__ = _repr  # type: ignore[method-assign]
    return dataclass(eq=False, repr=False)(cls)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[_T]) -> type[_T]:
    """An immutable dataclass that compares and hashes by its class and its fields."""
    names = [x.name for x in fields(identity_record(cls))]  # type: ignore[arg-type]
    values = attrgetter(*names) if len(names) > 1 else lambda self: tuple(getattr(self, name) for name in names)

    def equals(self: Any, other: Any) -> bool:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    for name, method in {"__eq__": equals, "__hash__": lambda self: hash(values(self))}.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _repr(self: Any) -> str:
    shown = ", ".join(f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr)
    return f"{type(self).__qualname__}({shown})"
