"""Atomics: their values, and the order that release and acquire give."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from tilewright.semantic.ir import numerics, ops
from tilewright.semantic.ir.dtypes import FROM_NUMPY
from tilewright.semantic.ir.effects import Order
from tilewright.semantic.ir.numerics import bits_of
from tilewright.semantic.ir.ops import AtomicKind
from tilewright.semantic.ir.ops.memory import SCOPES
from tilewright.simulator import tracing
from tilewright.simulator.agents import Agent, Delayed, Running
from tilewright.simulator.checks.clocks import Clock, joined
from tilewright.simulator.checks.shadow import Mode
from tilewright.simulator.steps import array_of, executes, to_stored
from tilewright.simulator.views import ResolvedView, elements, locate

_COARSE = 2.0**-100
_MODES = {
    AtomicKind.LOAD: Mode.ATOMIC_READ,
    AtomicKind.STORE: Mode.ATOMIC_WRITE,
    AtomicKind.EXCHANGE: Mode.ATOMIC_WRITE,
}


def combine(kind: AtomicKind, old: np.ndarray, operands: Sequence[np.ndarray], is_global: bool) -> np.ndarray:
    """What an atomic leaves in memory."""
    if kind is AtomicKind.CAS:
        return np.where(bits_of(old) == bits_of(operands[0]), operands[1], old)
    if kind.formula is None:
        return operands[0]
    if kind is AtomicKind.ADD and is_global and old.dtype == np.float32:
        return _flushed(_flushed(old) + _flushed(operands[0]))
    return numerics.evaluate(kind.formula, [old, operands[0]], FROM_NUMPY[old.dtype])


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def _adds_without_denormals(*terms: np.ndarray) -> bool:
    """Whether the terms are `f32` or `f64`, and so large that no sum of them is a denormal that needs flushing."""
    return all(x.dtype in (np.float32, np.float64) and not (np.abs(x[x != 0]) < _COARSE).any() for x in terms)


def _update(kind: AtomicKind, resolved: ResolvedView, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Applies the atomics one after another, and returns what each one found."""
    memory, flat = resolved.memory, resolved.flat()
    order = np.argsort(flat, kind="stable")
    targets, starts, counts = np.unique(flat[order], return_index=True, return_counts=True)
    index = elements(memory, targets)
    before = memory.get(index)
    current, found = before.copy(), np.empty(len(flat), memory.dtype)
    if kind is AtomicKind.ADD and current.dtype.kind in "iu":
        addends = operands[0][order]
        earlier = np.cumsum(addends, dtype=addends.dtype) - addends
        found[order] = np.repeat(current - earlier[starts], counts) + earlier
        current += np.add.reduceat(addends, starts, dtype=addends.dtype)
    elif kind is AtomicKind.ADD and counts.max() > len(targets) and _adds_without_denormals(current, operands[0]):
        for target, chosen in enumerate(np.split(order, starts[1:])):
            totals = np.add.accumulate(np.append(current[target], operands[0][chosen]))
            found[chosen], current[target] = totals[:-1], totals[-1]
    else:
        live = np.arange(len(targets))
        for repeat in range(counts.max()):
            live = live[counts[live] > repeat]
            chosen = order[starts[live] + repeat]
            found[chosen] = old = current[live]
            current[live] = combine(kind, old, [x[chosen] for x in operands], resolved.view.is_global)
    if not np.array_equal(bits_of(before), bits_of(current)):
        memory.set(index, current)
        memory.storage.changes += 1
    return found


def _domains(agent: Agent, scope: str) -> list[Hashable]:
    """The block, cluster or launch that a scope covers. A release and an acquire synchronize if they share one."""
    domains = {"block": agent.block, "cluster": agent.block.cluster, "gpu": None, "system": None}
    return list({domains[name] for name in SCOPES[: SCOPES.index(scope) + 1] if name in agent.launch.scopes})


def _acquire(agent: Agent, op: ops.Atomic, resolved: ResolvedView, offsets: list[int]) -> None:
    released, domains = resolved.memory.storage.released, _domains(agent, op.scope)
    clocks = [released[offset].get(domain) for offset in offsets if offset in released for domain in domains]
    for clock in {id(clock): clock for clock in clocks if clock}.values():
        agent.acquire(clock)


def _release(agent: Agent, op: ops.Atomic, resolved: ResolvedView, offsets: list[int]) -> None:
    """A read-modify-write continues the release sequence of earlier atomics, and a store starts a new one."""
    released = resolved.memory.storage.released
    if op.kind is AtomicKind.STORE:
        for offset in offsets:
            released.pop(offset, None)
    if Order.RELEASE not in op.order():
        return
    own, domains = agent.release(), _domains(agent, op.scope)
    merged: dict[int, tuple[Clock, Clock]] = {}
    for offset in offsets:
        clocks = released.setdefault(offset, {})
        for domain in domains:
            old = clocks.get(domain)
            if old is not None and Order.ACQUIRE not in op.order() and id(old) not in merged:
                merged[id(old)] = old, joined(old, own)
            clocks[domain] = merged[id(old)][1] if id(old) in merged else own


def _stale_values(agent: Agent, op: ops.Atomic, resolved: ResolvedView, offsets: list[int]) -> dict[int, np.generic]:
    """What the atomic finds in place of the latest values, by the index in `offsets`. An update finds the latest."""
    storage = resolved.memory.storage
    old = storage.old_values.visit(agent, offsets, resolved.read()[resolved.within], storage.changes, storage.released)
    return old if op.kind is AtomicKind.LOAD else {}


def _delay_of(agent: Agent, op: ops.Atomic) -> int | None:
    """A spin is delayed only once at each atomic, or it would never be seen to wait."""
    if not agent.idle:
        agent.polled.clear()
    elif op in agent.polled:
        return None
    agent.polled.add(op)
    return agent.launch.schedule.delay_of(op, agent.id)


@executes
def _atomic(op: ops.Atomic, agent: Agent) -> Running:
    if agent.launch.may_delay and (delay := _delay_of(agent, op)) is not None:
        yield Delayed(delay)
    resolved = locate(agent, op, op.view, op.mask, scattered=True)
    site, launch, order = agent.site(op), agent.launch, op.order()
    memory, storage, flat = resolved.memory, resolved.memory.storage, resolved.flat()
    checked, stale = storage.shadow is not None, {}
    if launch.log:
        launch.log.add(storage, op, agent.id)
    if checked and (launch.schedule.stale or Order.ACQUIRE in order):
        offsets = memory.offsets_bytes(flat).tolist()
        if launch.schedule.stale:
            stale = _stale_values(agent, op, resolved, offsets)
        if Order.ACQUIRE in order:
            _acquire(agent, op, resolved, [offset for index, offset in enumerate(offsets) if index not in stale])
    resolved.check_access(_MODES.get(op.kind, Mode.ATOMIC_UPDATE), site, agent.stamp())
    old = np.zeros(op.view.shape, memory.dtype)
    if op.kind is AtomicKind.LOAD:
        old = resolved.read()
        if stale:
            old.flat[np.flatnonzero(resolved.within)[list(stale)]] = list(stale.values())
    elif flat.size:
        operands = [array_of(agent, value)[resolved.within] for value in op.values]
        old[resolved.within] = found = _update(op.kind, resolved, operands)
        if checked and (order or storage.released):
            stored = flat[bits_of(found) == bits_of(operands[0])] if op.kind is AtomicKind.CAS else flat
            _release(agent, op, resolved, memory.offsets_bytes(np.unique(stored)).tolist())
    storage.old_values.changes = storage.changes
    agent.values.update(zip(op.results, [to_stored(old)]))
    tracing.executed(site, resolved)
