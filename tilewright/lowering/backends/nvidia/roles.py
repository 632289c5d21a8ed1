"""Warp specialization: the kernel's own warps run its body, and extra warps, the workers, join them for each event.

    own warps                                workers
    ...code before...
    store the roles' captures in shared memory
    ------------- block barrier -------------------------
    the roles on own warps                   the other roles
    ------------- block barrier -------------------------
    ...code after...

An event is a `specialize` or a `cluster_sync`. If one stands inside a loop or a branch, the workers cannot know what
comes next, so its number is stored in shared memory with the captures.

All the warps of a warpgroup must run the very same `setmaxnreg`, and pass a barrier before the next (PTX manual,
"setmaxnreg"). So the code branches on the register count first, and only then on the role.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import dropwhile
from typing import TypeVar

from mlir.dialects import nvvm

from tilewright.lowering.backends.common.context import ThreadContext
from tilewright.lowering.backends.common.flow import branch, repeat
from tilewright.lowering.backends.common.handlers import location
from tilewright.lowering.backends.common.packing import pack, unpack, word_bits
from tilewright.lowering.backends.common.scalars import TRUE, Int, Registers, Scalar, integer
from tilewright.lowering.backends.nvidia import dependent_launch, probes, ptx
from tilewright.lowering.backends.nvidia.asynchronous import sync_cluster, wait_for_stores
from tilewright.lowering.backends.nvidia.context import Context, emits
from tilewright.lowering.backends.nvidia.turns import finish_turns, start_turns
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Op, Region

_FINISHED = -1
Key = TypeVar("Key")


def _events(context: Context) -> list[Op]:
    return [op for op in context.lowered.program.body.walk() if isinstance(op, (ops.Specialize, ops.ClusterSync))]


def _is_dispatched(context: Context) -> bool:
    return bool(context.lowered.roles.captures) and not set(_events(context)) <= set(context.lowered.program.body.ops)


def _comes_first(op: Op, context: Context) -> bool:
    """Whether the roles can start without a block barrier: nothing has accessed memory, and no capture is stored."""
    lowered = context.lowered
    if any(count != lowered.roles.launch_registers for count in lowered.roles.resting_registers[1:]):
        return False  # The workers have run a `setmaxnreg`, and need a barrier before another.
    idle = (ops.Shared, ops.MBarriers, ops.Assume)
    busy = (x for x in lowered.program.body.ops if x in lowered.memory.scratch or not (x.pure or isinstance(x, idle)))
    stores_captures = op in lowered.roles.captures and lowered.roles.captures[op].via_shared
    return next(busy) is op and not stores_captures and not _is_dispatched(context)


def _capture_address(slot: int, context: Context) -> Int:
    assert context.lowered.memory.capture_buffer is not None
    return context.address(context.lowered.memory.capture_buffer) + 8 * slot


def _post_event(number: int, context: Context) -> None:
    ptx.store("shared", _capture_address(0, context), 4, [Int(number).value], context.leader)


def run_all_warps(context: Context) -> None:
    plan, own = context.lowered.roles, context.lowered.program.warps

    def run(registers: int | None, warps: range) -> None:
        _set_registers(plan.launch_registers, registers)
        is_own = {warp: warp < own for warp in warps}
        _split(is_own, lambda yes, part: _run_own_warps(context) if yes else _run_workers(part, context), context)

    _split(_registers_of(range(plan.warps), plan.resting_registers, context), run, context)


def _run_own_warps(context: Context) -> None:
    outer = dict(context.values)
    if dependent_launch.waits_in_body(context.lowered):
        dependent_launch.emit_body(context)
    else:
        context.emit_body(context.lowered.program.body)
    context.values = outer
    if _is_dispatched(context):
        _post_event(_FINISHED, context)
        context.sync_block()


def _run_workers(warps: range, context: Context) -> None:
    events = _events(context)
    if dependent_launch.waits_in_body(context.lowered):
        dependent_launch.wait_for_previous(context)
        dependent_launch.let_next_start(context)

    def next_event(_: list[Scalar]) -> tuple[Int, list[Scalar]]:
        context.sync_block()
        number = Int(ptx.load("shared", _capture_address(0, context), 4, [Int(0).value])[0])
        for i, event in enumerate(events):
            branch(number.equals(i), partial(_join_in, event, warps, context))
        return number.differs(_FINISHED), []

    if _is_dispatched(context):
        repeat(TRUE, [], next_event)
        return
    for event in events:
        if isinstance(event, ops.Specialize) and not _comes_first(event, context):
            context.sync_block()
        _join_in(event, warps, context)


def _join_in(op: Op, warps: range, context: Context) -> None:
    if not isinstance(op, ops.Specialize):
        sync_cluster(context)
        return
    captures, outer = context.lowered.roles.captures[op], dict(context.values)
    with location(op.span):
        for slot, value in enumerate(captures.via_shared, 1):
            address, zero = _capture_address(slot, context), Int(0, word_bits(value.dtype, 1)).value
            context.values[value] = unpack(ptx.load("shared", address, value.dtype.bytes, [zero]), value.dtype, 1)
        context.emit(captures.rematerialized)
        _run_roles(op, warps, context)
    context.values = outer


@emits(ops.ClusterSync)
def _cluster_sync(op: ops.ClusterSync, context: Context) -> None:
    if _is_dispatched(context):
        _post_event(_events(context).index(op), context)
        context.sync_block()
    sync_cluster(context)


@emits(ops.Specialize)
def _specialize(op: ops.Specialize, context: Context) -> list[Registers]:
    if captures := context.lowered.roles.captures.get(op):
        for slot, value in enumerate(captures.via_shared, 1):
            address, words = _capture_address(slot, context), pack(context[value], value.dtype)
            ptx.store("shared", address, value.dtype.bytes, words, context.leader)
    if _is_dispatched(context):
        _post_event(_events(context).index(op), context)
    if not _comes_first(op, context):
        context.sync_block()
    _run_roles(op, range(context.lowered.program.warps), context)
    sources = op.own_role.body.results if op.own_role else []
    return [context.passed(source, result) for source, result in zip(sources, op.results)]


def _run_roles(op: ops.Specialize, warps: range, context: Context) -> None:
    """Runs the roles that `warps` belong to. All those warps must have the same register count outside the roles."""
    plan = context.lowered.roles
    role_of = {warp: role for role in op.roles for warp in plan.partitions[role.body].span}
    resting = _registers_of(warps, plan.resting_registers, context)[warps[0]]
    is_last = op is context.lowered.program.body.ops[-1] and not _is_dispatched(context)

    def run_role(role: ops.Role | None, _: range) -> None:
        if role:
            _run_role(role, role is op.own_role, is_last, context)

    def run(registers: int | None, part: range) -> None:
        _set_registers(resting, registers)
        _split({warp: role_of.get(warp) for warp in part}, run_role, context)
        if not is_last:
            context.sync_block()
            _set_registers(registers, resting)

    _split(_registers_of(warps, plan.registers.get(op, ()), context), run, context)


def _registers_of(warps: range, by_group: Sequence[int], context: Context) -> dict[int, int | None]:
    return {warp: by_group[warp // context.target.warpgroup_warps] if by_group else None for warp in warps}


def _split(keys: Mapping[int, Key], run: Callable[[Key, range], None], context: Context) -> None:
    """Branches to one copy of `run` for each stretch of consecutive warps that have the same key."""
    first, key = next(iter(keys.items()))
    rest = dict(dropwhile(lambda item: item[1] == key, keys.items()))
    stretch = range(first, first + len(keys) - len(rest))
    inside = context.block.warp.less(stretch.stop) if rest else TRUE
    branch(inside, lambda: run(key, stretch), lambda: _split(rest, run, context))


def _set_registers(old: int | None, new: int | None) -> None:
    if old and new and old != new:
        actions = nvvm.SetMaxRegisterAction
        nvvm.setmaxregister(new, actions.increase if new > old else actions.decrease)


def _run_role(role: ops.Role, is_own: bool, is_last: bool, context: Context) -> None:
    partition, block = context.lowered.roles.partitions[role.body], context.block
    warp, thread = block.warp - partition.first_warp, block.thread - context.target.lanes * partition.first_warp
    copy = warp // partition.warps if partition.copies > 1 else Int(0)
    warp, thread = warp & partition.warps - 1, thread & context.target.lanes * partition.warps - 1

    def body(thread_context: ThreadContext) -> None:
        with context.as_thread(thread_context):
            if takes_turns := role.body is context.lowered.turns.body:
                start_turns(context)
            context.emit_body(role.body)
            if takes_turns:
                finish_turns(context)
            if not is_last and (partition.elected or not is_own):  # No other thread can wait for this role's stores.
                drain(role.body, done=True)

    if partition.elected:
        alone = partial(body, ThreadContext(partition, Int(0), Int(0), copy))
        branch(warp.equals(0), lambda: branch(_elect(thread, context), alone))
        context.converge()
        if context.lowered.probes:
            probes.rejoin()
    else:
        body(ThreadContext(partition, thread, warp, copy))


def _elect(thread: Int, context: Context) -> Int:
    """ptxas keeps the values of an elected thread in uniform registers, which is where TMA wants them."""
    return Int(nvvm.elect_sync(integer(1)), 1) if context.target.is_hopper_or_later else thread.equals(0)


def drain(body: Region, done: bool) -> None:
    """Waits for the body's TMA stores and `cp.async` copies, as shared memory must outlast the copies that use it."""
    kinds = {type(op) for op in body.walk()}
    if ops.TmaStore in kinds:
        wait_for_stores(0, done)
    if ops.CopyAsync in kinds and not done:
        ptx.plain("cp.async.wait_all")
