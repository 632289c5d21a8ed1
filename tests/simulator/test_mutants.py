"""Every planted fault in every explicit kernel is reported, unless there is a reason why it is no fault.

A wrong result does not count as a report. `pytest -s` prints the figures.
"""

from collections import Counter, defaultdict
from functools import cache, partial

import numpy as np
import pytest
from cases import EXAMPLES, all_cases, explicit, target_of
from launches import kernel_of, plan_of, run_plan, target_for
from mutants import ARRIVALS, SIGNALS, WAITS, acts, mutants_of
from sampling import in_sample

import tilewright as tw
from tilewright.lowering.sync.pending import track_pending
from tilewright.semantic.analysis.analyses import Analyses
from tilewright.semantic.analysis.protocol import check_protocol
from tilewright.semantic.ir import ops
from tilewright.tools.inputs import gather
from tilewright.tools.samples import sample_binding

FILES = sorted([*EXAMPLES.rglob("*.tile"), *(EXAMPLES.parent / "tilewright" / "library").rglob("*.tile")])


def batch_of(seed, *shape):
    return explicit.whole_numbers(np.random.default_rng(seed), shape, explicit.BF16)


def matrices(groups):
    return {"a": batch_of(0, 1, 384, 328), "b": batch_of(1, groups, 520, 328), "c": batch_of(2, 1, 384, 520)}


def attention_inputs(tiles, queries, keys, *names):
    """One block takes all the jobs of two heads, and a causal mask leaves some jobs only one iteration."""
    lengths = dict.fromkeys(("k", "v", "dk", "dv"), keys)
    arrays = {name: batch_of(seed, 1, 2, lengths.get(name, queries), 64) for seed, name in enumerate(names)}
    schedule = {"blocks": 1, "jobs": 2 * tiles, "tiles": tiles, "section": 1, "short": 0, "group": 1}
    rules = {"left": 1000, "right": 0, "from_end": 1, "scale": 0.01}
    return arrays | schedule | rules | {"counter": np.zeros(1, np.int32)}


INPUTS = {
    "hopper.forward": lambda: attention_inputs(2, 200, 90, "q", "k", "v", "o") | {"BN": 32},
    "hopper_gradients.backward": lambda: (
        attention_inputs(3, 192, 260, "q", "k", "v", "do", "dk", "dv")
        | {"from_end": 0, "statistics": batch_of(6, 1, 2, 4, 192).astype(np.float32)}
        | {"dq_acc": np.zeros((1, 2, 6, 64, 32), np.float32), "has_offsets": np.ones(1, np.int32), "shares": 1}
    ),
    "grouped.specialized": lambda: matrices(2) | {"offsets": np.array([0, 150, 380], np.int32)},
    "matmul.specialized": lambda: (
        matrices(1) | {"factor": 1.0, "blocks": 4, "jobs": 9, "group_m": 2, "whole": 9, "splits": 1}
    ),
}
"""For the library's kernels whose arguments must agree with each other, as random ones do not."""

OTHER_DATA = {
    "hopper.forward": ("next stage of notes.1",),
    "hopper_gradients.backward": ("next stage of note:", "next stage of numbers.1", "next stage of buffers: wgmma"),
    "wide.across_cluster": ("next stage of found",),
    "wide.loss_across_cluster": ("next stage of found",),
}
"""These read another field of a stage, or an older stage after the last iteration: a wrong value, in order."""

HARMLESS = {
    ("hopper", "move down: wait(self.full[self.stage], self.parity)"): "what it passes is of another ring",
    ("hopper", "move down: wait(self.empty[stage], self.parity ^ 1)"): "it still comes before the copy",
    ("hopper", "move up: expect(bar, buffers[stage].bytes)"): "the wait still comes before the copy",
    ("hopper", "move up: arrive(self.empty[self.stage])"): "what it passes does not use that stage",
    ("hopper", "move down: wait(self.turns[role_id()], self.parity)"): "turns guard no data",
    ("hopper", "move up: arrive(self.turns[following])"): "turns guard no data",
    ("hopper.", "move down: wgmma_wait(1)"): "it passes the turn, which guards no data",
    ("hopper_gradients", "move up: wgmma_wait(0)"): "it passes a load of the statistics",
    ("hopper_gradients", "move down: wgmma_wait(0)"): "it passes a load of the statistics",
    ("hopper_gradients", "move up: wgmma_wait(2)"): "the store that it passes is to the other buffer",
    ("hopper_gradients", "move up: tma_store_wait(0)"): "it waits sooner",
    ("hopper_gradients", "move down: tma_store_wait(0)"): "the store that it passes is not to the staging",
    ("blackwell-matmul", "move up: tma_store_wait(1)"): "it waits sooner",
    ("blackwell-matmul", "move up: arrive(acc_empty[turn % 2])"): "the `tma_store` it passes reads no tensor memory",
    ("wide.", "drop: cluster_sync()"): "the first only waits for the peers to start, and here they start together",
    ("wide.", "move down: cluster_sync()"): "the same",
    ("matmul_async", "move down: copy_wait(STAGES - 2)"): "the copy that it passes is in no group yet",
    ("matmul_async", "move down: copy_commit()"): "the load that it passes is of another stage",
}
"""What the rules below do not cover, by the start of the kernel's case name and the mutant."""


def reason_it_is_harmless(subject, program, mutant):
    """These hold only of a mutant that has run to its end, so that it is known not to deadlock."""
    op, change, passed = mutant.op, mutant.change, mutant.passed
    if change == "duplicate" and isinstance(op, (*WAITS, ops.ClusterSync)):
        return "a second wait passes at once"
    if change == "lower depth" or (change == "duplicate" and isinstance(op, ops.CopyCommit)):
        return "it waits for more"
    if change == "move up" and (isinstance(op, ops.Wait) or (isinstance(op, WAITS) and isinstance(passed, ARRIVALS))):
        return "it waits sooner"
    if change == "move down" and isinstance(op, ARRIVALS):
        return "it signals later"
    if isinstance(passed, (ops.Load, ops.Store)) and _is_private(passed, program):
        return "it passes an access to a tensor that is read-only, or that no other op touches"
    if isinstance(op, ops.TmaStoreWait) and _is_last(op, program.body):
        return "nothing follows it, and the end of the kernel awaits the stores"
    return next(
        (why for (start, name), why in HARMLESS.items() if subject.startswith(start) and name == mutant.name), None
    )


def _is_private(access, program):
    tensor = access.view.memory
    users = [op for op in program.body.walk() if tensor in op.operands]
    return access.view.is_global and (not tensor.type.mutable or users == [access])


def _is_last(op, region):
    last = next(filter(acts, reversed(region.ops)), None)
    return last is op or (isinstance(last, ops.Specialize) and any(_is_last(op, inner) for inner in last.regions))


def subjects():
    """Each kernel once, with the inputs of its first case. They must be large enough to go round its rings.

    A shipped kernel with no case gets its `INPUTS`, or else those of `tile run`.
    """
    shipped = {path.read_text(): path for path in FILES}
    cases = [case for case in explicit.CASES if case.name != "ring_no_tiles"]
    found = {}
    for case in cases + [case for case in all_cases() + all_cases("sm_100a") if case.source in shipped]:
        kernel = kernel_of(case.source, case.kernel)
        found.setdefault((case.source, kernel.name), (case.name, kernel, partial(_arguments, case)))
    for source, path in shipped.items():
        for kernel in tw.load(path, target=target_of(source)):
            name = f"{path.stem}.{kernel.name}"
            found.setdefault((source, kernel.name), (name, kernel, INPUTS.get(name, partial(_made_up, kernel))))
    return {name: (kernel, arguments) for name, kernel, arguments in found.values() if _is_explicit(kernel)}


def _is_explicit(kernel):
    program = kernel.instance(sample_binding(kernel, {}), target_for(kernel), show_notes=False).program
    return any(isinstance(op, SIGNALS) for op in program.body.walk())


def _made_up(kernel):
    return gather(kernel, {}, {}, 0).values


def _arguments(case):
    return case.arguments() | case.statics


SUBJECTS = subjects()


def verdict(plan, arguments, program):
    """Who reports it, or else the results."""
    try:
        check_protocol(program)
    except tw.CompileError:
        with pytest.raises(tw.SimulationError):  # or the static check has raised a false alarm
            run_plan(plan, arguments(), program, out=lambda _: None)
        return "static"
    try:
        twin = program.clone()
        track_pending(Analyses(twin, plan.specialization))
        return run_plan(plan, arguments(), program, out=lambda _: None)
    except tw.CompileError:
        return "static"
    except tw.SimulationError as fault:
        return fault.kind


@cache
def outcomes(subject):
    kernel, arguments = SUBJECTS[subject]
    plan, found = plan_of(kernel, arguments()), []
    right = verdict(plan, arguments, plan.program)
    assert isinstance(right, dict), f"a false alarm: {right}"
    mutants = list(mutants_of(plan.program))
    for mutant in mutants:
        chosen = in_sample(f"{mutant.line} {mutant.name}", 3 if "across_cluster" in subject else 1 + len(mutants) // 32)
        if not chosen or (program := mutant.apply(plan.program)) is None:
            continue
        outcome = verdict(plan, arguments, program)
        if isinstance(outcome, dict):
            same = all(outcome[name].tobytes() == right[name].tobytes() for name in right)
            reason = reason_it_is_harmless(subject, plan.program, mutant)
            outcome = "WRONG" if not same else "harmless" if reason else "UNEXPLAINED"
            outcome = "other data" if not same and mutant.name.startswith(OTHER_DATA.get(subject, ())) else outcome
        found.append((mutant, outcome))
    return found


@pytest.mark.parametrize("subject", SUBJECTS)
def test_every_mutant_is_caught_or_harmless(subject):
    missed = [f"{outcome}: line {x.line}, {x.name}" for x, outcome in outcomes(subject) if outcome.isupper()]
    assert not missed, "\n".join(["give a reason, or a case or `INPUTS` that go round the rings:", *missed])


def test_every_kind_of_change_is_caught_somewhere():
    table = defaultdict(Counter)
    for mutant, outcome in (pair for subject in SUBJECTS for pair in outcomes(subject)):
        for row in (mutant.change, "all"):
            table[row][outcome if outcome in ("static", "harmless", "other data") else "simulated"] += 1
    print(f"\n{len(SUBJECTS)} kernels", *(f"{row}: {dict(counts)}" for row, counts in sorted(table.items())), sep="\n")
    assert [row for row, counts in table.items() if set(counts) == {"harmless"}] == ["lower depth"]
