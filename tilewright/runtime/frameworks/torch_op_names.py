"""The default name of a kernel's own op.

PyTorch knows an op only by its name, both in the dispatcher and in the disk cache of `torch.compile`. So two ops with
different gradients must not share one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakSet

from tilewright.runtime.builds.cache import digest_of

Backward = Callable[..., Any] | None

OPS: dict[str, tuple[Any, Backward]] = {}
"""By name, each op and the `backward` that it was made with."""
GENERATED: WeakSet[Callable[..., Any]] = WeakSet()
"""The autograd formulas of ops that were made with no `backward`, until the user registers another."""


def stem_of(kernel_name: str, identity: object, statics: object, backward: Backward) -> str:
    """This may not change: it is the whole name in programs that earlier releases exported."""
    code = getattr(backward, "__code__", None)
    label = (code.co_qualname, code.co_firstlineno) if code else type(backward).__qualname__
    return f"tilewright::{kernel_name}_{digest_of((identity, statics, label))[:12]}"


def free_name(stem: str, backward: Backward) -> str:
    """The same in every process, but for a number if an op with another gradient has it already."""

    def is_free(name: str) -> bool:
        op, known = OPS.get(name, (None, backward))
        formula = getattr(op, "_backward_fn", None)
        return _is_same(known, backward) and (backward is not None or formula is None or formula in GENERATED)

    first = stem if backward is None else f"{stem}_{digest_of(_contents(backward))[:8]}"
    return next(filter(is_free, (f"{first}_{number}" if number > 1 else first for number in count(1))))


def _is_same(a: Any, b: Any) -> bool:
    """A `lambda` that captures nothing is the same each time that its line runs."""

    def is_bare(x: Any) -> bool:
        return inspect.isfunction(x) and not (x.__closure__ or x.__defaults__ or x.__kwdefaults__)

    return a == b or (is_bare(a) and is_bare(b) and a.__code__ is b.__code__ and a.__globals__ is b.__globals__)


def _contents(function: Any) -> list[object]:
    """Its text, and the plain numbers among the variables that it names."""
    if isinstance(function, partial):
        return [*_contents(function.func), *_numbers(*function.args, *function.keywords.values())]
    found = list[object]()
    with suppress(OSError, TypeError):
        found.append(inspect.getsource(function))
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(function)
        captured = sorted({**names.globals, **names.nonlocals}.items())
        found += _numbers(*(value for _, value in captured), *(function.__defaults__ or ()))
    return found


def _numbers(*values: object) -> list[object]:
    return [value for value in values if isinstance(value, int | float)]
