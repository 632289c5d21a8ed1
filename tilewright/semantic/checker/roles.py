"""`specialize` and its roles: which variables each role can read, and which of its assignments outlive it."""

from __future__ import annotations

from tilewright.lang import syntax
from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Label
from tilewright.layouts.shapes import is_power_of_two
from tilewright.semantic.checker import trees
from tilewright.semantic.checker.arguments import static_int
from tilewright.semantic.checker.context import Context, scoped
from tilewright.semantic.checker.values import POISON, DeferredError, is_tile, spell
from tilewright.semantic.ir.core import Region, Value
from tilewright.semantic.ir.ops import Role, Specialize
from tilewright.targets import Feature

ROLE_SETTINGS = ("warps", "registers", "copies")


def check_specialize(cx: Context, node: syntax.Specialize) -> None:
    cx.need(Feature.ROLES, "`specialize`")
    if cx.role:
        message = f"`specialize` cannot stand inside role `{cx.role.name}`"
        raise cx.error(Code.ROLE, message, help="put all the roles side by side in one `specialize`")
    roles = [_declare(cx, role) for role in node.roles]
    own = [role for role in roles if role.warps is None]
    if len(own) > 1:
        message = f"roles `{own[0].name}` and `{own[1].name}` both omit `warps`"
        related, help = [Label(own[0].span, "this one has the kernel's own warps")], "give one of them `warps=`"
        raise cx.error(Code.ROLE, message, node.roles[roles.index(own[1])], related=related, help=help)
    lost: dict[str, object] = {}
    kept: dict[str, object] = {}
    for role, source in zip(roles, node.roles):
        changes = _check_role(cx, role, source.body)
        if role.warps is None:
            kept = changes
        else:
            lost |= {name: POISON if x is POISON else _made_in(cx, name, role) for name, x in changes.items()}
    exported = _export(cx, own[0].body, kept) if own else []
    results = dict(zip(exported, cx.emit(Specialize(tuple(roles), span=cx.span)).results))
    for inner, result in results.items():
        result.name = inner.name
    cx.frame.update(lost)
    for name, value in kept.items():
        found = (results.get(x, x) if isinstance(x, Value) else x for x in trees.leaves(cx, value))
        cx.frame[name] = trees.with_leaves(value, found)


def warp_count(cx: Context, value: object, code: Code, at: syntax.Node) -> int:
    warps = static_int(cx, value, "warps", at=at)
    most = cx.chip.warps_per_block
    if warps > most or not is_power_of_two(warps):
        raise cx.error(code, f"`warps` must be a power of two up to {most}, and is {spell(warps)}", at)
    return warps


def _declare(cx: Context, node: syntax.Role) -> Role:
    warps, registers, copies = None, None, 1
    for setting in node.settings:
        if (value := cx.evaluate(setting.value)) is None:
            continue
        if setting.name == "warps":
            warps = warp_count(cx, value, Code.ROLE, setting)
        elif setting.name == "copies":
            copies = static_int(cx, value, "copies", 1, cx.chip.warps_per_block, setting)
        elif (registers := static_int(cx, value, "registers", at=setting)) not in cx.chip.role_registers:
            counts = cx.chip.role_registers
            allowed = f"a multiple of {counts.step} from {counts[0]} to {counts[-1]}"
            raise cx.error(Code.REGISTERS, f"`registers` must be {allowed}, and is {spell(registers)}", setting)
    if warps is None and copies > 1:
        message = f"role `{node.name}` runs on the kernel's own warps, so it cannot have {copies} copies"
        raise cx.error(Code.ROLE, message, node, help="give it `warps=`")
    return Role(node.name, warps, registers, copies, Region(), cx.span_of(node))


def _check_role(cx: Context, role: Role, body: syntax.Block) -> dict[str, object]:
    """Checks the role's body, and returns the variables that it assigns."""
    frame = cx.frame
    with frame.trial():
        if role.warps is not None:
            holding_tiles = [name for name, x in frame.variables.items() if any(map(is_tile, trees.nodes(cx, x)))]
            frame.update({name: _outer_tile(cx, name, role) for name in holding_tiles})
        with scoped(cx, role=role), cx.inside(role.body), frame.trial() as changes:
            cx.run(body)
    return {name: value for name, value in changes.items() if name.isidentifier()}


def _outer_tile(cx: Context, name: str, role: Role) -> DeferredError:
    message = f"`{name}` is a tile in the registers of other warps, so role `{role.name}` cannot see it"
    related = [Label(cx.frame.assigned_at[name], "made here")] if name in cx.frame.assigned_at else []
    help = "make it inside the role, or pass it through a `shared` buffer"
    return DeferredError(Code.ROLE, message, tuple(related), help)


def _made_in(cx: Context, name: str, role: Role) -> DeferredError:
    message = f"`{name}` was assigned in role `{role.name}`, whose warps have ended"
    related = (Label(cx.frame.assigned_at.get(name, role.span), "assigned here"),)
    help = "pass it through a `shared` buffer; only the assignments of a role without `warps` last"
    return DeferredError(Code.ROLE, message, related, help)


def _export(cx: Context, body: Region, kept: dict[str, object]) -> list[Value]:
    """Makes the run-time values that the role assigned into its results."""
    local, exported = body.local_values(), dict[Value, None]()
    for name, value in kept.items():
        if ref := trees.local_memory(cx, value, local):
            message = f"`{name}` is a view of `{ref.name}`, which was made in a role and ends with it"
            kept[name] = DeferredError(Code.ROLE, message, help="make the buffer before `specialize`")
        else:
            exported |= {x: None for x in trees.leaves(cx, value) if isinstance(x, Value) and x in local}
    body.results = list(exported)
    return body.results
