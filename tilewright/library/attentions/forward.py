"""Prepares the launches of a forward pass."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from tilewright.library.attentions.choices import SLAB, Decode, Hopper, Plain
from tilewright.library.attentions.dispatch import choose_forward
from tilewright.library.attentions.problems import Problem
from tilewright.library.attentions.steps import Launch, Step, Values, allocator
from tilewright.library.common.counters import counters_beside
from tilewright.library.common.operands import Array, dense
from tilewright.semantic.ir.dtypes import F32, I32


def known_of(problem: Problem) -> Values:
    inputs = {operand.name: operand.info for operand in (problem.q, problem.k, problem.v)}
    return {**inputs, **problem.views, **problem.scalars, "seed": 0, "group": problem.group}


def schedule_of(problem: Problem, heads: int, tiles: int, section: int) -> Values:
    """The arguments of `job_of` in `jobs.tile`. The host computes them, to save the producer's few registers."""
    blocks = min(problem.q.machine.num_sms, heads * tiles)
    # A section of less than a wave would save no traffic, and would start long jobs late.
    section = max(section, heads if heads * tiles <= 2 * blocks else blocks // tiles)
    order = {"jobs": heads * tiles, "tiles": tiles, "section": section, "short": heads % section}
    return {"counter": dense(I32, 1), "blocks": blocks, **order}


def prepare_forward(problem: Problem) -> Callable[[Values], tuple[Array, Array | None]]:
    rows, wants_lse = problem.q.shape[:3], problem.options.return_lse
    shape, choice = (*rows, problem.v.shape[3]), choose_forward(problem)[0]
    known = known_of(problem) | {"o": dense(problem.result, *shape), "lse": dense(F32, *rows) if wants_lse else None}
    statics = problem.statics | {"PAGE": problem.page}
    launch: Launch
    if isinstance(choice, Hopper):
        launch = _hopper(problem, choice, statics, known)
    elif isinstance(choice, Plain):
        statics |= {"BM": choice.queries, "BN": choice.keys, "WARPS": choice.warps}
        launch = Step("plain.forward", statics, known | {"tiles": problem.tiles(problem.q, choice.queries)})
    else:
        launch = _decode(problem, choice, statics, known)
    new_o = allocator(problem.q, problem.result, shape, problem.views.get("q_starts"))
    new_lse = allocator(problem.q, F32, rows, problem.views.get("q_starts"))

    def run(values: Values) -> tuple[Array, Array | None]:
        o, lse = new_o(values["q_starts"]), new_lse(values["q_starts"]) if wants_lse else None
        launch(values | {"o": o, "lse": lse})
        return o, lse

    return run


def _hopper(problem: Problem, choice: Hopper, statics: Values, known: Values) -> Launch:
    (batch, heads, _, size), tiles = problem.q.shape, problem.tiles(problem.q, SLAB * choice.consumers)
    keys = problem.typical_keys * (problem.sequences if problem.packed else 1)
    head_bytes = max(keys, 1) * (size + problem.v.shape[3]) * problem.k.dtype.bytes
    section = max((choice.section_megabytes << 20) // head_bytes, 1) * problem.group
    schedule = schedule_of(problem, batch * heads, tiles, section)
    tiling = {"CONSUMERS": choice.consumers, "BN": choice.keys, "STAGES": choice.stages, "Q_STAGES": choice.q_stages}
    tiling["PADDING"] = choice.padding
    switches = {"HOLDS_Q": choice.holds_q, "STAGED": choice.staged, "TURNS": int(choice.turns)}
    switches["SMALL_SCALE"] = problem.folded and problem.scalars["scale"] < 1 / 4
    step = Step("hopper.forward", statics | tiling | switches, known | schedule)
    counters = counters_beside(problem.q)
    return lambda values: step(values | {"counter": counters()})


def _decode(problem: Problem, choice: Decode, statics: Values, known: Values) -> Launch:
    statics = statics | {"BM": choice.rows, "BN": choice.keys, "WARPS": choice.warps, "STAGES": choice.stages}
    shape, wants_lse = (choice.splits, *known["o"].shape), problem.options.return_lse
    if choice.splits == 1:
        whole = {"o": dense(problem.result, *shape), "lse": dense(F32, *shape[:-1]) if wants_lse else None}
        return Step("plain.decode", statics, known | whole)
    partials = {"o": dense(F32, *shape), "lse": None, "lse_parts": dense(F32, 2, *shape[:-1])}
    decode = Step("plain.decode", statics, known | partials)
    rows, size = prod(shape[1:-1]), shape[-1]
    flat = {"parts": dense(F32, choice.splits, rows, size), "lse_parts": dense(F32, 2, choice.splits, rows)}
    flat |= {"o": dense(problem.result, rows, size)} | ({"lse": dense(F32, rows)} if wants_lse else {})
    # The combining kernel is bound by the latency of its loads, so it takes as many splits at once as it can.
    chunk = next((size for size in (8, 16, 32) if size >= choice.splits), 64)
    combine = Step("plain.combine", {"CHUNK": chunk}, flat)
    new_parts, new_lse_parts = problem.q.allocator(F32, shape), problem.q.allocator(F32, (2, *shape[:-1]))

    def launch(values: Values) -> None:
        parts, lse_parts = new_parts(), new_lse_parts()
        decode(values | {"o": parts, "lse_parts": lse_parts})
        combine(values | {"parts": parts, "lse_parts": lse_parts})

    return launch
