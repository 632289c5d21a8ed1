"""Prepares the launches of a backward pass.

Its kernels must all round a logit alike. On the CPU, Hopper's run in the simulator, and native code adds in another
order. So alongside those, the plain kernels that take logits are `simulated` too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from tilewright.lang.errors import LaunchError
from tilewright.library.attentions.choices import BACKWARD_KEYS, SLAB, Hopper, HopperBackward, PlainBackward
from tilewright.library.attentions.dispatch import (
    choose_backward,
    choose_forward,
    plain_backward,
    suits_tma,
    why_no_gradients,
)
from tilewright.library.attentions.forward import known_of, schedule_of
from tilewright.library.attentions.problems import Operands, Problem
from tilewright.library.attentions.steps import Launch, Step, Values, allocator
from tilewright.library.common.copies import copier
from tilewright.library.common.counters import counters_beside
from tilewright.library.common.launches import given, info_of
from tilewright.library.common.operands import Array, dense
from tilewright.semantic.ir.dtypes import F32, I32

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_STARTS = {"q": "q_starts", "k": "k_starts", "v": "k_starts"}
_LINE = 32
"""The width of the rows of the buffer in which the warp-specialized kernel accumulates dQ."""


def prepare_backward(problem: Problem, operands: Operands, wanted: Collection[str]) -> Callable[[Values], Values]:
    """Returns a function that gives the gradients for q, k and v, and for the bias and the sinks if `wanted`."""
    if obstacle := why_no_gradients(problem):
        raise LaunchError(obstacle)
    q, rows, choice = problem.q, problem.q.shape[:3], choose_backward(problem)[0]
    known = known_of(problem) | _checked_results(problem, operands)
    names = [name for name in DIFFERENTIABLE if operands[name] and (name in "qkv" or name in wanted)]
    makers: dict[str, Callable[[], Array]] = {}
    results: dict[str, Callable[[Array], Array]] = {}
    for operand in (given(operands[name], name) for name in names):
        shape = (1,) * (4 - len(operand.shape)) + operand.shape if operand.name == "bias" else operand.shape
        known[f"d{operand.name}"] = dense(operand.dtype, *shape)
        starts = problem.views.get(_STARTS.get(operand.name, ""))
        results[operand.name] = allocator(q, operand.dtype, operand.shape, starts)

    specialized = isinstance(choice, HopperBackward)
    # The gradient of a sum arrives with strides of 0, and one copy costs less than the plain kernels would.
    copied = copier(given(operands["do"], "do")) if specialized and not suits_tma(known["do"]) else None
    if copied:
        known["do"] = dense(q.dtype, *known["do"].shape)
    tile = SLAB if problem.packed else choice.queries if isinstance(choice, HopperBackward) else 4
    padded = problem.tiles(q, tile) * tile
    for name, scratch in (("statistics", dense(F32, *rows[:2], 4, padded)), ("has_offsets", dense(I32, 1))):
        known[name], makers[name] = scratch, q.allocator(scratch.dtype, scratch.shape)

    if choice.shares > 1:
        for name, (batch, heads, *others) in (("dk_shares", problem.k.shape), ("dv_shares", problem.v.shape)):
            known[name] = dense(F32, batch, heads * choice.shares, *others)
            makers[name] = q.allocator(F32, known[name].shape)
    known["shares"] = choice.shares

    if isinstance(choice, HopperBackward):
        steps = _hopper(problem, choice, known, makers)
    else:
        steps = [*_statistics(problem, known), _for_keys(problem, choice, known), _for_queries(problem, choice, known)]
    if choice.shares > 1:
        steps.append(Step("gradients.add_shares", {}, known))
    if "bias" in names:
        steps.append(Step("gradients.for_bias", problem.statics, known, simulated=specialized))
    if "sinks" in names:
        steps.append(Step("gradients.for_sinks", {}, known))

    def run(values: Values) -> Values:
        values = values | {name: make() for name, make in makers.items()}
        values |= {f"d{name}": make(values.get(_STARTS.get(name, ""))) for name, make in results.items()}
        if copied:
            values["do"] = copied(values["do"])
        for step in steps:
            step(values)
        return {name: values[f"d{name}"] for name in names}

    return run


def _checked_results(problem: Problem, operands: Operands) -> Values:
    rows = problem.q.shape[:3]
    for name in ("o", "do"):
        given(operands[name], name).expect((problem.result,), (*rows, problem.v.shape[3]))
    for name in ("lse", "dlse") if operands["dlse"] else ("lse",):
        given(operands[name], name).expect((F32,), rows)
    return {name: info_of(operands[name]) for name in ("o", "do", "lse", "dlse")}


def _statistics(problem: Problem, known: Values, simulated: bool = False) -> list[Step]:
    (batch, heads), tiles = problem.q.shape[:2], problem.tiles(problem.q, SLAB)
    blocks = min(tiles, -(-2 * problem.q.machine.num_sms // max(batch * heads, 1)))
    rules = {name: problem.statics[name] for name in ("FOLDED", "CAPPED")}
    mixed = isinstance(choose_forward(problem)[0], Hopper) != simulated
    scalars = {
        "blocks": blocks,
        "tiles": tiles,
        "noise": 2.0**-17 if mixed and problem.q.info.device is None else 0.0,
    }
    return [
        Step("statistics.prepare", {"FOLDED": problem.folded}, known),
        Step("statistics.renormalize", rules | {"BM": SLAB}, known | scalars, simulated),
    ]


def _by_shares(kernel: str, statics: Values, known: Values) -> Launch:
    """The step that makes dK and dV, or if there are several shares of each, those."""
    if known["shares"] == 1:
        return Step(kernel, statics, known)
    step = Step(kernel, statics, known | _shares_in(known) | {"group": known["group"] // known["shares"]})
    return lambda values: step(values | _shares_in(values))


def _shares_in(values: Values) -> Values:
    return {"dk": values["dk_shares"], "dv": values["dv_shares"]}


def _for_keys(problem: Problem, choice: PlainBackward, known: Values) -> Launch:
    statics = problem.statics | {"BN": choice.own, "BM": choice.step, "WARPS": choice.warps}
    return _by_shares("gradients.for_keys", statics, known | {"tiles": problem.tiles(problem.k, choice.own)})


def _for_queries(problem: Problem, choice: PlainBackward, known: Values, simulated: bool = False) -> Step:
    choice = choice.for_queries or choice
    statics = problem.statics | {"BM": choice.own, "BN": choice.step, "WARPS": choice.warps}
    tiles = problem.tiles(problem.q, choice.own)
    return Step("gradients.for_queries", statics, known | {"tiles": tiles}, simulated)


def _hopper(
    problem: Problem, choice: HopperBackward, known: Values, makers: dict[str, Callable[[], Array]]
) -> list[Launch]:
    """The steps of the warp-specialized backward pass. It adds the scratch arrays that they need to `makers`."""
    q, (batch, heads, _, padded) = problem.q, known["statistics"].shape
    width, kv_heads = SLAB if problem.head_size <= SLAB else 2 * SLAB, batch * problem.k.shape[1] * choice.shares
    head_bytes = problem.group // choice.shares * padded * width * (2 * q.dtype.bytes + F32.bytes)
    section = max((choice.section_megabytes << 20) // head_bytes, 1)
    known = known | schedule_of(problem, kv_heads, problem.tiles(problem.k, BACKWARD_KEYS), section)
    makers["counter"] = counters_beside(q)
    kernel, statics = "hopper_gradients.backward", {"BM": choice.queries, "STAGES": choice.stages}
    if problem.options.deterministic:
        return [
            *_statistics(problem, known, simulated=True),
            _by_shares(kernel, problem.statics | statics, known),
            _for_queries(problem, plain_backward(problem), known, simulated=True),
        ]
    flat = dense(F32, batch, heads, padded, width)
    parts = dense(F32, batch, heads, 2 * padded // choice.queries, choice.queries * width // (2 * _LINE), _LINE)
    makers["dq_acc"] = q.allocator(F32, flat.shape)
    sizes = {"BM": choice.queries, "DV": problem.v.shape[3]}
    return [
        *_statistics(problem, known | {"dq_acc": flat}, simulated=True),
        _by_shares(kernel, problem.statics | statics, known | {"dq_acc": parts}),
        Step("hopper_gradients.convert", sizes, known | {"dq_acc": parts}),
    ]
