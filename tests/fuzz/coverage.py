"""Finds which of the compiler's rewrites a kernel went through.

Most say so in a remark. For the rest, each pass that `lowering/pipeline.py` imports is wrapped to see whether it
changed the program, so a new pass is watched without being listed here.
"""

import inspect
import re
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import backends

from fuzz.trials import compiling
from tilewright.lowering import pipeline
from tilewright.lowering.canonical import shared_fallback
from tilewright.lowering.remarks import Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.runtime.builds import build as builds
from tilewright.semantic.inference.indices import SHARED_DIVISION
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import Region, field_names
from tilewright.targets import Feature

_ANALYSES = {
    "check_bulk_copies",
    "check_trivial_conversions",
    "overlapped_work",
    "asks_for_stages",
    "find_coarsening",
    "find_slow_paths",
    "has_small_tiles",
    "why_not_jammable",
    "why_not_more_warps",
    "plan_turns",
    "synchronizes_itself",
    "has_synchronous_copies",
    "list_conversions",
    "plan_fusion",
    "plan_interface",
    "plan_memory",
    "plan_overlaps",
    "plan_roles",
    "takes_scales",
    "may_use_tensor_memory",
    "used_values",
}
"""These leave the program as it is."""
_PASSES = {
    name: function
    for name, function in inspect.getmembers(pipeline, inspect.isfunction)
    if re.match(r"tilewright\.lowering\.(?!pipeline)", function.__module__) and name not in _ANALYSES
}
_BUFFER_REASONS = {
    *shared_fallback.CONVERSIONS,
    "the source of `gather`",
    "the counts of `histogram`",
    "a `dot` accumulator",
}
"""Each shared-memory fallback, and a `dot` that goes through tensor memory, leaves a buffer with one of these."""
_MMAS = (ops.Wgmma, ops.Mma)
_UNFUSED = "a multiply or subtraction that is kept from fusing"
FOLDED_SCALE = "a scale that is folded into an exponent"

REWRITES = {*Rewrite.__members__, *_PASSES, *_BUFFER_REASONS, *(x.__name__ for x in _MMAS), _UNFUSED, FOLDED_SCALE}
REWRITES |= {SHARED_DIVISION, *(f"Caution.{level.name}" for level in Caution if level)}


@contextmanager
def recording():
    """Yields a set, which gains the `REWRITES` of each kernel that is lowered. A form that was given up adds none."""
    reached, changed_by = set(), defaultdict(set)

    def watched(name, function):
        def run(subject, *rest, **named):
            body = subject if isinstance(subject, Region) else getattr(subject, "program", subject).body
            before, result = _snapshot(body), function(subject, *rest, **named)
            if _snapshot(body) != before:
                assert result is not False, f"{name} changed the program, and left its analyses in place"
                changed_by[body].add(name)
            return result

        return run

    def lower(program, specialization, options, caution=Caution.NONE):
        lowered = pipeline.lower(program, specialization, options, caution)
        if caution and program.has_dots and (program.target.has(Feature.WGMMA) or caution.warp_factor > 1):
            reached.add(f"Caution.{caution.name}")
        reached.update(changed_by[lowered.program.body], _evident_in(lowered))
        return lowered

    backends.kernel_of.cache_clear()  # A kernel keeps its builds, and would not be lowered again.
    passes = {name: watched(name, function) for name, function in _PASSES.items()}
    with mock.patch.object(builds, "lower", lower), mock.patch.multiple(pipeline, **passes):
        yield reached


def rewrites_of(kernel):
    """Lowers it, and runs nothing."""
    case = kernel.case()
    with recording() as reached, compiling(kernel):
        backends.build_of(backends.plan_of(case, case.arguments(), case.target))
    return reached


def _snapshot(body):
    """Ops, values and regions compare by identity, and views by their contents."""
    carried = [(*region.arguments, *region.results) for region in body.regions()]
    return carried + [(op, *op.results, *(getattr(op, name) for name in field_names(type(op)))) for op in body.walk()]


def _evident_in(lowered):
    found = {remark.applied.name for remark in lowered.remarks if remark.applied}
    for op in lowered.program.body.walk():
        if isinstance(op, (ops.Shared, ops.Tmem)) and op.reason in _BUFFER_REASONS:
            found.add(op.reason)
        if isinstance(op, _MMAS) and not op.explicit:
            found.add(type(op).__name__)
        if isinstance(op, ops.ConvertLayout) and op.reason == SHARED_DIVISION:
            found.add(op.reason)
    if lowered.fusion.unfused:
        found.add(_UNFUSED)
    if any(fold.factor for fold in lowered.fusion.folds.values()):
        found.add(FOLDED_SCALE)
    return found
