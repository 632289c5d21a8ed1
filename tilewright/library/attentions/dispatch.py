"""Picks a kernel and its tiles by signature, shape and target, and says why."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from numbers import Integral

from tilewright.lang.errors import LaunchError
from tilewright.library.attentions import cpu, full_precision
from tilewright.library.attentions.choices import (
    BACKWARD_KEYS,
    SLAB,
    Backward,
    Decode,
    Forward,
    Hopper,
    HopperBackward,
    Plain,
    PlainBackward,
    Turns,
)
from tilewright.library.attentions.estimates import backward_queries, forward_scores
from tilewright.library.attentions.keywords import PAGING, SCALES
from tilewright.library.attentions.problems import FP8, Problem, result_dtype
from tilewright.library.common.operations import Call
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import BF16, F16, F32
from tilewright.semantic.ir.tma import ALIGNMENT_BYTES, tensor_obstacle
from tilewright.targets import Feature

_MIN_SPLIT_KEYS = 256
"""The fewest keys for one block of a split decode: fewer would not fill its pipeline stages."""
_DEEP_START = 22e3
"""What the narrow heads' deeper rings add to a launch, in scores."""
_JOB_QUERIES, _SHARE_QUERIES = 96, 128
"""What a backward job's start and end cost, and what leaving a share to be added up does, in queries."""
_MOST_SHARE_BYTES, _LEAST_GAIN = 256 << 20, 0.9
"""Shares may take so much memory, and must bring the time under this part of what it is without them."""
_ALIKE = f"a tile's sides are at least {cpu.LEAST_SIDE}, so that both passes round a logit alike"


def suits_tma(info: ArrayInfo) -> bool:
    order = range(len(info.shape))[::-1]
    return info.strides[-1] == 1 and not tensor_obstacle(*info[:4], order, written=True)


def _why_not_hopper(problem: Problem) -> str | None:
    if problem.machine.is_cpu:
        return "the CPU runs only plain kernels"
    if not (target := problem.machine.target).has(Feature.WGMMA):
        return f"{target.name} has no `wgmma`"
    if (
        problem.k.dtype not in (F16, BF16)
        or problem.views.keys() & set(SCALES)
        or problem.result is not problem.q.dtype
    ):
        return "the warp-specialized kernels take f16 or bf16 throughout, with no scales"
    for operand in (problem.q, problem.k, problem.v):
        if not suits_tma(operand.info):
            return f"`{operand.name}` is empty, or its rows are not contiguous and aligned to {ALIGNMENT_BYTES} bytes"
    return None


def _why_not_hopper_backward(problem: Problem) -> str | None:
    if problem.machine.is_cpu or problem.q.dtype is F32:
        return _why_not_hopper(problem)
    if problem.packed and problem.score_mods:
        return "packed sequences leave no registers for more than a scale"
    if problem.head_size > 2 * SLAB:
        return f"a warpgroup's registers cannot hold dK and dV for heads of {problem.head_size}"
    return _why_not_hopper(problem)


def _for_narrow_heads(problem: Problem) -> Hopper:
    """Taller and wider tiles are faster for each score, but fill less of their last ones, and are slower to start."""
    is_lean = "sinks" not in problem.views and problem.scalars["scale"] < 1 / 4  # Else 128 keys spill for three.
    no_turns = Turns.NONE.value
    three = Hopper(3, 128, 3, 2, holds_q=False) if is_lean else Hopper(3, 112, 3, 2, holds_q=False, turns=no_turns)
    costs = {
        three: (0.88 if is_lean else 0.91, _DEEP_START),
        Hopper(2, 208, 2, 2, holds_q=False): (0.955, _DEEP_START),
        Hopper(2, 128, 3, 2, holds_q=False, turns=no_turns): (1.0, _DEEP_START),
        Hopper(): (1.07, 0),
        Hopper(1, 128, 3, 2, holds_q=False, turns=no_turns): (1.45, 0),
    }
    return _fastest(problem, costs)


def _fastest(problem: Problem, costs: dict[Hopper, tuple[float, float]]) -> Hopper:
    """`costs` has each choice's time for one score, and that of its start."""
    return min(costs, key=lambda x: costs[x][0] * forward_scores(problem, SLAB * x.consumers, x.keys) + costs[x][1])


def _hopper_tiles(problem: Problem) -> Hopper:
    size, is_ragged = problem.head_size, bool(problem.packed or problem.page)
    if size > 192 and problem.typical_keys <= 1024 and not (problem.score_mods or is_ragged):
        # Short jobs gain more by a staged result than by large tiles.
        alone = Hopper(1, 64, holds_q=False, turns=Turns.NONE.value)
        return _fastest(problem, {Hopper(keys=48, holds_q=False): (1.0, 0.0), alone: (1.2, 0.0)})
    if size > 192:
        keys = 48 if problem.score_mods or (problem.packed and problem.page) else 64 if is_ragged else 80
        spills = size > 224 and problem.options.dropout and not problem.folded
        return Hopper(keys=32 if spills else keys, holds_q=False, staged=False)
    if size > 128:
        if problem.score_mods or problem.page:
            return Hopper(keys=64 if problem.score_mods else 96, holds_q=False, staged=False)
        is_long = size <= 160 and problem.typical_keys > 1024
        return Hopper(keys=96, holds_q=False, staged=False) if is_long else Hopper(keys=64, holds_q=False)
    if problem.score_mods:
        return Hopper(keys=64, stages=3, holds_q=False, q_stages=2)
    if is_ragged:
        return Hopper(holds_q=False, q_stages=2) if problem.page else Hopper()
    if size <= 64 and problem.q.shape[2] > 2 * SLAB:
        return _for_narrow_heads(problem)
    costs = {Hopper(): (1.0, 0.0), Hopper(1, turns=Turns.NONE.value): (1.6, 0.0)}
    return _fastest(problem, costs | ({Hopper(3, 96, holds_q=False): (0.93, 0.0)} if 64 < size <= 80 else {}))


def _hopper(problem: Problem) -> Hopper:
    """Pieces of 64 bytes are fast enough for TMA, unless it has to copy single rows."""
    choice = _hopper_tiles(problem)
    if problem.page:
        return replace(choice, staged=choice.staged and not problem.packed)
    is_whole = all(x.shape[3] % (64 if problem.packed else 32) == 0 for x in (problem.q, problem.v))
    return choice if is_whole else replace(choice, padding=64)


def _plain(problem: Problem) -> Plain:
    if problem.machine.is_cpu:
        return cpu.PLAIN
    if problem.lacks_mma:
        return full_precision.plain(problem)
    size, target = problem.head_size, problem.machine.target
    if size > 128 and problem.has_scant_memory:
        return Plain(64, 16, 8 if problem.score_mods else 4)
    if size > 128:
        return Plain(queries=128 if target.has(Feature.WGMMA) else 64, keys=32)
    return Plain(keys=32 if problem.score_mods or problem.is_cramped else 64)


def _decode(problem: Problem, rows: int) -> Decode:
    if problem.machine.is_cpu:
        return cpu.decode(problem, rows)
    blocks = max(problem.sequences * problem.k.shape[1], 1)
    splits = max(1, min(2 * problem.machine.num_sms // blocks, problem.typical_keys // _MIN_SPLIT_KEYS))
    if problem.lacks_mma:
        return full_precision.decode(problem, rows, splits)
    if problem.head_size > 128 and problem.has_scant_memory and rows > 16:
        return Decode(splits, SLAB, keys=16)
    return Decode(splits, 16 if rows <= 16 else SLAB, keys=32 if problem.head_size > 128 or problem.is_cramped else 64)


def _why_not_padded(asked: Hopper, problem: Problem) -> str | None:
    if asked.padding not in (16, 32, 64):
        return "`padding` is 16, 32 or 64"
    width = problem.v.shape[3] + -problem.v.shape[3] % asked.padding
    return "to stage packed results, set `padding` to 64" if problem.packed and asked.staged and width % 64 else None


def choose_forward(problem: Problem) -> tuple[Forward, str]:
    asked = problem.options.choice
    if not problem.machine.is_cpu:
        return _forward(problem, asked)
    choice, reason = _forward(problem, None if isinstance(asked, Hopper) else asked)
    if isinstance(asked, Hopper):
        reason += f"; {asked} has no effect on the CPU"
    assert not isinstance(choice, Hopper)
    if problem.page or (alike := cpu.forward_alike(choice)) == choice:
        return choice, reason
    if problem.options.return_lse:
        return alike, f"{reason}; {_ALIKE}"
    return choice, f"{reason}; with `return_lse` or autograd, {_ALIKE}"


def _forward(problem: Problem, asked: Forward | None) -> tuple[Forward, str]:
    rows, obstacle = problem.q.shape[2] * problem.group, _why_not_hopper(problem)
    if asked is not None:
        if isinstance(asked, Decode):
            obstacle = "it takes no packed queries" if problem.packed else None
        if isinstance(asked, Hopper):
            obstacle = obstacle or _why_not_padded(asked, problem)
        if not isinstance(asked, Forward):
            raise LaunchError(f"`choice` takes a Hopper, a Plain or a Decode, not {asked!r}")
        if obstacle and not isinstance(asked, Plain):
            raise LaunchError(f"{asked} cannot run this call: {obstacle}")
        return asked, "the call asks for it"
    if rows <= (full_precision.most_decode_rows(problem) if problem.lacks_mma else SLAB) and not problem.packed:
        return _decode(problem, rows), f"the {rows} queries that share each head of keys fit in one tile"
    if obstacle:
        return _plain(problem), obstacle
    return _hopper(problem), "the target has `wgmma`, and TMA can copy the operands"


def _for_wide_heads(problem: Problem, is_tight: bool) -> PlainBackward:
    """Two warpgroups split the columns of dK and dV. Longer steps would spill."""
    if not (problem.score_mods or problem.packed):
        queries = PlainBackward(128, 64) if problem.head_size <= 192 else PlainBackward(64, 64, 4)
        return PlainBackward(64, 64, for_queries=queries)
    return PlainBackward(64, 16 if is_tight else 32, for_queries=PlainBackward(64, 32, 4))


def plain_backward(problem: Problem) -> PlainBackward:
    if problem.machine.is_cpu:
        return cpu.BACKWARD
    if problem.lacks_mma:
        return full_precision.backward(problem)
    by_tma = not _why_not_hopper(problem)
    has_mods = bool(problem.options.dropout), bool(problem.views.keys() & {"bias", "mask", "slopes"})
    if problem.head_size > 128 and by_tma and not (all(has_mods) or (problem.packed and problem.head_size > 192)):
        return _for_wide_heads(problem, any(has_mods))
    if problem.head_size > 128:
        return PlainBackward(own=32, step=16 if problem.packed or all(has_mods) or problem.has_scant_memory else 32)
    by_threads = problem.packed or not all(suits_tma(x.info) for x in (problem.q, problem.k, problem.v))
    if problem.packed and by_tma and not problem.score_mods:
        return PlainBackward(64, 64, 4) if problem.head_size > 64 else PlainBackward(step=64)
    target = problem.machine.target
    if problem.has_scant_memory and (by_threads or problem.head_size > 64):
        is_tight = problem.score_mods or by_threads or problem.repeats_operands
        return PlainBackward(own=64, step=16 if is_tight else 32)
    if by_threads and (problem.head_size > 64 or problem.score_mods or target.has(Feature.TCGEN05)):
        return PlainBackward(own=64, warps=4)  # Beside two warpgroups, copying threads have too few registers.
    if target.has(Feature.TCGEN05) and problem.head_size > 64 and "mask" in problem.views:
        return PlainBackward(own=64, warps=4)
    if target.has(Feature.TCGEN05) and problem.head_size > 64 and not problem.score_mods:
        return PlainBackward(64, 64, for_queries=PlainBackward())  # With 128 keys, the producer spills.
    by_mma = not (target.has(Feature.WGMMA) or target.has(Feature.TCGEN05))  # `mma` holds its operands in registers
    return PlainBackward(own=64 if by_mma and problem.head_size > 64 else 128, step=16 if problem.score_mods else 32)


def _shares(problem: Problem, own: int, step: int) -> int:
    """Few heads of keys make few, long jobs, which would leave multiprocessors idle."""
    share_bytes = F32.bytes * prod(problem.k.shape[:3]) * (problem.k.shape[3] + problem.v.shape[3])
    most = min(problem.group, _MOST_SHARE_BYTES // max(share_bytes, 1))
    if most < 2:
        return 1
    times = {1: _LEAST_GAIN * backward_queries(problem, own, step, 1, _JOB_QUERIES)}
    for shares in (n for n in range(2, most + 1) if problem.group % n == 0):
        times[shares] = backward_queries(problem, own, step, shares, _JOB_QUERIES + _SHARE_QUERIES)
    return min(times, key=times.__getitem__)


def _why_not(asked: Backward, problem: Problem) -> str | None:
    if not isinstance(asked.shares, Integral) or asked.shares < 1 or problem.group % asked.shares:
        return f"`shares` must divide the {problem.group} heads of `q` that each head of `k` serves"
    if isinstance(asked, PlainBackward):
        return None
    is_misfit = problem.packed and asked.queries != SLAB
    return f"packed sequences take {SLAB} queries at a time" if is_misfit else _why_not_hopper_backward(problem)


def choose_backward(problem: Problem) -> tuple[Backward, str]:
    asked = problem.options.backward_choice
    if not problem.machine.is_cpu:
        return _backward(problem, asked)
    choice, reason = _backward(problem, None if isinstance(asked, HopperBackward) else asked)
    if isinstance(asked, HopperBackward):
        reason += f"; {asked} has no effect on the CPU"
    assert isinstance(choice, PlainBackward)
    alike = cpu.backward_alike(choice)
    return alike, reason if alike == choice else f"{reason}; {_ALIKE}"


def _backward(problem: Problem, asked: Backward | None) -> tuple[Backward, str]:
    if asked is not None:
        if not isinstance(asked, Backward):
            raise LaunchError(f"`backward_choice` takes a HopperBackward or a PlainBackward, not {asked!r}")
        if refusal := _why_not(asked, problem):
            raise LaunchError(f"{asked} cannot run this call: {refusal}")
        return replace(asked, shares=int(asked.shares)), "the call asks for it"
    obstacle, narrow, queries = _why_not_hopper_backward(problem), problem.head_size <= SLAB, problem.typical_queries
    is_short = max(queries, problem.typical_keys) < BACKWARD_KEYS and not problem.score_mods
    if obstacle or (is_short and (narrow or problem.packed)):
        plain = plain_backward(problem) if obstacle else PlainBackward(64, 64, 4)
        reason = obstacle or "the sequences do not fill a warp-specialized tile"
        return replace(plain, shares=_shares(problem, plain.own, plain.step)), reason
    if problem.score_mods:
        choice = HopperBackward(queries=64 if narrow else 32, stages=3)
    else:
        is_tall = narrow and queries > SLAB and not problem.packed
        choice = HopperBackward(queries=128) if is_tall else HopperBackward(stages=3)
    how = "a second kernel makes dQ in a fixed order" if problem.options.deterministic else "dQ is added up by TMA"
    shares = _shares(problem, BACKWARD_KEYS, choice.queries)
    return replace(choice, shares=shares), f"the target has `wgmma`, and {how}"


def why_no_gradients(call: Call) -> str | None:
    if any(getattr(call, name) for name in PAGING):
        return "attention over pages has no gradients"
    if call.k.dtype in FP8 or any(getattr(call, name) for name in SCALES) or result_dtype(call) is not call.q.dtype:
        return "gradients need f16, bf16 or f32 throughout, with no scales"
    return None
