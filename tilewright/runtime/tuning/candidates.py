"""Validates the candidates of a tuning run, and converts their values to types that JSON can store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tilewright.lang.diagnostics import did_you_mean
from tilewright.lang.errors import LaunchError
from tilewright.layouts.specs import Spec
from tilewright.runtime.calls.arguments import Call, static_value
from tilewright.runtime.calls.scalars import kind_of
from tilewright.semantic.checker.definitions import Candidate, KernelDefinition
from tilewright.semantic.ir.dtypes import DType

_EXAMPLE = '`candidates=[{"BLOCK": 512}, {"BLOCK": 1024}]`'


def checked_candidates(kernel: KernelDefinition, listed: Iterable[Mapping[str, object]], call: Call) -> list[Candidate]:
    """Returns the candidates without the parameters that the call passes, and without the duplicates that leaves."""
    statics, found = [static.name for static in kernel.signature.statics], dict[str, Candidate]()
    for given in listed if isinstance(listed, Iterable) else [listed]:
        if not isinstance(given, Mapping):
            raise LaunchError(f"the candidates are a list of dictionaries, as in {_EXAMPLE}")
        for name in given:
            if name not in statics:
                hint = did_you_mean(str(name), statics) or f"it has {', '.join(statics) or 'none'}"
                raise LaunchError(f"`{kernel.name}` has no compile-time parameter `{name}`; {hint}")
        candidate = {name: _plain(name, given[name]) for name in statics if name in given and name not in call.statics}
        found.setdefault(repr(candidate), candidate)
    if not found:
        raise LaunchError(
            f"`{kernel.name}` has no candidates: give it a line such as `tune BLOCK=(512, 1024)`, or pass {_EXAMPLE}"
        )
    return list(found.values())


def _plain(name: str, given: object) -> int | float | str:
    value = static_value(given)
    if isinstance(value, int | float | str):
        return value
    if value is None or isinstance(value, DType | Spec):
        return str(value)
    raise LaunchError(f"a candidate gives `{name}` one value, and cannot give it {kind_of(given)}")
