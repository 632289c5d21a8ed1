"""`tune`: the values of compile-time parameters that are worth timing.

    tune BM=(64, 128), BN=(128, 256)
    tune BM=256, BN=128, WARPS=8

Each line stands for all its combinations and the lines are concatenated, so this gives five candidates.
"""

from __future__ import annotations

from itertools import product
from math import prod

from tilewright.lang import syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import did_you_mean
from tilewright.semantic.checker.context import Context
from tilewright.semantic.checker.definitions import Candidate, Signature, Static
from tilewright.semantic.checker.signature import fits_kind
from tilewright.semantic.checker.values import Typed, describe, spell

_MOST_CANDIDATES = 1024


def read_candidates(cx: Context, kernel: syntax.Kernel, signature: Signature) -> tuple[Candidate, ...]:
    statics = {static.name: static for static in signature.statics}
    local = {*statics, *signature.dimensions, *(x.name for x in (*signature.arguments, *signature.results))}
    found: list[Candidate] = []
    for line in (node for node in kernel.body if isinstance(node, syntax.Tune)):
        with cx.recovering():
            choices = {x.name: _choices(cx, x, statics, local) for x in line.settings}
            if (count := len(found) + prod(map(len, choices.values()))) > _MOST_CANDIDATES:
                message = f"this makes {count:,} candidates, and the limit is {_MOST_CANDIDATES:,}"
                raise cx.error(Code.LIMIT, message, line, help="list the likely combinations on lines of their own")
            found += [dict(zip(choices, values)) for values in product(*choices.values())]
    return tuple(found)


def _choices(
    cx: Context, setting: syntax.Keyword, statics: dict[str, Static], local: set[str]
) -> list[int | float | str]:
    name, node = setting.name, setting.value
    if name not in statics:
        help = did_you_mean(name, statics) or f"declare it in the kernel's `[...]`, as in `{name}: int`"
        if name == "warps":
            help = "declare `WARPS: int = 4`, write `launch ..., warps=WARPS`, and tune that"
        raise cx.error(Code.PARAMETER, f"`{name}` is not a compile-time parameter", setting, help=help)
    for inner in syntax.names_in(node):
        if inner.name in local:
            help = "list plain values, and rule out those that do not suit with `require`"
            raise cx.error(Code.NOT_STATIC, f"a candidate cannot depend on `{inner.name}`", inner, help=help)
    listed = cx.constant(cx.evaluate(node))
    values = listed if isinstance(listed, tuple) else (listed,)
    if not values:
        raise cx.error(Code.PARAMETER, f"`{name}` has no value to try", node)
    # A function is recorded by its source text, such as `std.relu`, since its bare name may not be in scope.
    nodes = node.items if isinstance(node, syntax.Tuple) else () if isinstance(listed, tuple) else (node,)
    choices = []
    for at, value in enumerate(value.value if isinstance(value, Typed) else value for value in values):
        if not fits_kind(statics[name], value):
            message = f"`{name}` must be `{statics[name].annotation}`, and this is {describe(value)}"
            raise cx.error(Code.PARAMETER, message, nodes[at] if nodes else node)
        choices.append(value if isinstance(value, int | float) else nodes[at].span.text if nodes else spell(value))
    return choices
