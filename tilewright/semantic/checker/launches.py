"""`launch` and `require`: the statements that the launcher evaluates on the host."""

from __future__ import annotations

from math import prod

from tilewright.lang import syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.semantic.checker.arguments import integer, static_bool, static_int
from tilewright.semantic.checker.arithmetic import truth
from tilewright.semantic.checker.context import Context, LaunchSettings
from tilewright.semantic.checker.conversions import number_of
from tilewright.semantic.checker.roles import warp_count
from tilewright.semantic.checker.values import Numeric, spell
from tilewright.semantic.ir.core import Value
from tilewright.semantic.ir.ops import Assume
from tilewright.semantic.ir.program import Requirement
from tilewright.semantic.ir.size_expressions import Expression, expression_of
from tilewright.targets import Feature

LAUNCH_SETTINGS = ("grid", "warps", "cluster", "resident", "overlap")
_AXES = 3


def for_host(cx: Context, value: Numeric, what: str, at: syntax.Node, code: Code = Code.LAUNCH) -> Expression:
    expression = expression_of(value, cx.host_names) if isinstance(value, Value) else number_of(value)
    if expression is None:
        help = "it may use parameters, dimensions, scalar arguments and `num_sms()`"
        raise cx.error(code, f"{what} must be known before the kernel starts", at, help=help)
    return expression


def check_launch(cx: Context, node: syntax.Launch) -> None:
    if cx.launch.span:
        raise cx.error(Code.LAUNCH, "a kernel has one `launch`", related=[Label(cx.launch.span, "the first")])
    launch = cx.launch = LaunchSettings(span=cx.span)
    if cx.region is not cx.body:
        raise cx.error(Code.MISPLACED, "`launch` cannot depend on anything at run time", help="make it the first line")
    for setting in node.settings:
        with cx.recovering(), cx.at(setting):
            value = cx.evaluate(setting.value)
            if setting.name == "grid":
                launch.grid = _grid(cx, value, setting.value)
            elif setting.name == "warps":
                launch.warps = warp_count(cx, value, Code.LAUNCH, setting)
            elif setting.name == "cluster":
                launch.cluster = _cluster(cx, value)
            elif setting.name == "resident":
                launch.resident = static_bool(cx, value, "resident")
            else:
                launch.overlap = static_bool(cx, value, "overlap")
    for extent, size in zip(launch.grid, launch.cluster):
        if isinstance(extent, int) and extent % size:
            raise cx.error(Code.LAUNCH, f"a grid of {extent} blocks does not divide into clusters of {size}")


def _three(cx: Context, value: object, what: str) -> tuple[object, ...]:
    items = value if isinstance(value, tuple) else (value,)
    if not 1 <= len(items) <= _AXES:
        raise cx.error(Code.LAUNCH, f"`{what}` has one to three axes, and this has {len(items)}")
    return (*items, 1, 1)[:_AXES]


def _grid(cx: Context, value: object, at: syntax.Node) -> tuple[Expression, Expression, Expression]:
    extents = [integer(cx, item, "an extent of the grid", at) for item in _three(cx, value, "grid")]
    for extent in extents:
        if isinstance(extent, int) and extent < 0:
            raise cx.error(Code.LAUNCH, f"an extent of the grid cannot be {extent}", at)
    x, y, z = (for_host(cx, extent, "the grid", at) for extent in extents)
    return x, y, z


def _cluster(cx: Context, value: object) -> tuple[int, int, int]:
    x, y, z = sizes = [static_int(cx, item, "cluster") for item in _three(cx, value, "cluster")]
    if prod(sizes) > 1:
        cx.need(Feature.CLUSTERS, "a cluster")
    most = cx.chip.blocks_per_cluster
    if prod(sizes) > most or min(sizes) < 1:
        raise cx.error(Code.LAUNCH, f"a cluster has 1 to {most} blocks, and this is {spell(value)}")
    return x, y, z


def check_require(cx: Context, node: syntax.Require) -> None:
    holds = truth(cx, cx.evaluate(node.condition), node.condition)
    if holds is False:
        message = node.message or f"the requirement `{' '.join(node.condition.span.text.split())}` does not hold"
        raise cx.error(Code.REQUIRE, message, node.condition, known_values(cx, node.condition))
    if not isinstance(holds, Value):
        return
    if cx.region is not cx.body:
        help = "move it to the top of the kernel, or use `assert` or `assume`"
        raise cx.error(Code.MISPLACED, "the launcher checks `require`, so it must be reached on every path", help=help)
    condition = for_host(cx, holds, "a requirement", node.condition, Code.REQUIRE)
    cx.requirements.append(Requirement(condition, cx.span_of(node.condition), node.message))
    cx.emit(Assume(holds, span=cx.span_of(node.condition)))


def known_values(cx: Context, condition: syntax.Node) -> str:
    """Lists the compile-time numbers that a condition mentions, as in "with STAGES = 1", for an error message."""
    names = dict.fromkeys(node.name for node in syntax.names_in(condition))
    values = {name: cx.frame.variables.get(name, cx.frame.namespace.values.get(name)) for name in names}
    known = [f"{name} = {spell(value)}" for name, value in values.items() if isinstance(value, (int, float))]
    return f"with {', '.join(known)}" if known else ""
