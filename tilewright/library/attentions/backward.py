"""Plans the launches of a backward pass. Its kernels must all round a logit alike, and as the forward pass did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.library.attentions import full_precision
from tilewright.library.attentions.choices import BACKWARD_KEYS, SLAB, HopperBackward, PlainBackward
from tilewright.library.attentions.dispatch import choose_backward, plain_backward, suits_tma
from tilewright.library.attentions.forward import known_of, schedule_of
from tilewright.library.attentions.problems import Problem
from tilewright.library.attentions.steps import Values, clear_outside, launch
from tilewright.library.common.copies import row_major_copy
from tilewright.library.common.launches import Plan
from tilewright.library.common.operands import reshaped
from tilewright.runtime.calls.launch_plans import Scalar
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import F32, I32

_STARTS = {"dq": "q_starts", "dk": "k_starts", "dv": "k_starts"}
_LINE = 32
"""The width of the rows of the buffer in which the warp-specialized kernel accumulates dQ."""


def plan_backward(plan: Plan, problem: Problem, seed: Scalar, views: Mapping[str, ArrayInfo | None]) -> None:
    """`views` has the forward pass's results, their gradients, and a view for each gradient that is wanted."""
    q, choice, known = problem.q, choose_backward(problem)[0], known_of(plan, problem, seed) | dict[str, Any](views)
    for name, starts in _STARTS.items():
        clear_outside(plan, known[name], problem.views.get(starts))
    # The gradient of a sum arrives with strides of 0, and one copy costs less than kernels that read it so would.
    if not problem.machine.is_cpu and suits_tma(q.info) and not suits_tma(known["do"]):
        known["do"] = row_major_copy(plan, known["do"])
    tile = SLAB if problem.packed else choice.queries if isinstance(choice, HopperBackward) else 4
    known["statistics"] = plan.workspace(F32, *q.shape[:2], 4, problem.tiles(q, tile) * tile)
    known["has_offsets"], known["shares"] = plan.workspace(I32, 1), choice.shares
    if choice.shares > 1:
        for name, (batch, heads, *others) in (("dk_shares", problem.k.shape), ("dv_shares", problem.v.shape)):
            known[name] = plan.workspace(F32, batch, heads * choice.shares, *others)

    if isinstance(choice, HopperBackward):
        _hopper(plan, problem, choice, known)
    else:
        _statistics(plan, problem, known)
        _for_keys(plan, problem, choice, known)
        _for_queries(plan, problem, choice, known)
    if choice.shares > 1:
        launch(plan, "gradients.add_shares", {}, known)
    if dbias := known["dbias"]:
        whole = reshaped(dbias, *(1,) * (4 - len(dbias.shape)), *dbias.shape)
        sides = full_precision.bias_tiles(problem) if problem.lacks_mma or problem.has_scant_memory else {}
        launch(plan, "gradients.for_bias", problem.statics | sides, known | {"dbias": whole})
    if known["dsinks"]:
        launch(plan, "gradients.for_sinks", {}, known)


def _statistics(plan: Plan, problem: Problem, known: Values) -> None:
    sides = full_precision.renormalize_tiles(problem) if problem.lacks_mma else {"BM": SLAB}
    (batch, heads), tiles = problem.q.shape[:2], problem.tiles(problem.q, sides["BM"])
    blocks = min(tiles, -(-2 * problem.machine.num_sms // max(batch * heads, 1)))
    rules = {name: problem.statics[name] for name in ("FOLDED", "CAPPED")}
    launch(plan, "statistics.prepare", {"FOLDED": problem.folded}, known)
    launch(plan, "statistics.renormalize", rules | sides, known | {"blocks": blocks, "tiles": tiles})


def _by_shares(plan: Plan, kernel: str, statics: Values, known: Values) -> None:
    """The launch that makes dK and dV, or if there are several shares of each, those."""
    if known["shares"] > 1:
        known = known | {"dk": known["dk_shares"], "dv": known["dv_shares"], "group": known["group"] // known["shares"]}
    launch(plan, kernel, statics, known)


def _for_keys(plan: Plan, problem: Problem, choice: PlainBackward, known: Values) -> None:
    statics = problem.statics | {"BN": choice.own, "BM": choice.step, "WARPS": choice.warps}
    _by_shares(plan, "gradients.for_keys", statics, known | {"tiles": problem.tiles(problem.k, choice.own)})


def _for_queries(plan: Plan, problem: Problem, choice: PlainBackward, known: Values) -> None:
    choice = choice.for_queries or choice
    statics = problem.statics | {"BM": choice.own, "BN": choice.step, "WARPS": choice.warps}
    launch(plan, "gradients.for_queries", statics, known | {"tiles": problem.tiles(problem.q, choice.own)})


def _hopper(plan: Plan, problem: Problem, choice: HopperBackward, known: Values) -> None:
    q, (batch, heads, _, padded) = problem.q, known["statistics"].shape
    width, kv_heads = SLAB if problem.head_size <= SLAB else 2 * SLAB, batch * problem.k.shape[1] * choice.shares
    head_bytes = problem.group // choice.shares * padded * width * (2 * q.dtype.bytes + F32.bytes)
    section = max((choice.section_megabytes << 20) // head_bytes, 1)
    known = known | schedule_of(plan, problem, kv_heads, problem.tiles(problem.k, BACKWARD_KEYS), section)
    kernel, statics = "hopper_gradients.backward", problem.statics | {"BM": choice.queries, "STAGES": choice.stages}
    if problem.options.deterministic:
        _statistics(plan, problem, known)
        _by_shares(plan, kernel, statics, known | {"dq_acc": None})
        _for_queries(plan, problem, plain_backward(problem), known)
        return
    flat = plan.workspace(F32, batch, heads, padded, width)
    parts = reshaped(flat, batch, heads, 2 * padded // choice.queries, choice.queries * width // (2 * _LINE), _LINE)
    _statistics(plan, problem, known | {"dq_acc": flat})
    _by_shares(plan, kernel, statics, known | {"dq_acc": parts})
    launch(
        plan, "hopper_gradients.convert", {"BM": choice.queries, "DV": problem.v.shape[3]}, known | {"dq_acc": parts}
    )
