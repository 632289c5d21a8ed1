"""Instrumented builds give the right results, add no synchronization, and record what each warp did."""

import re
from collections import Counter
from functools import partial

import backends
import numpy as np
import planted
import pytest
from cases import Case, all_cases, example
from refusals import refusal
from sampling import in_sample

import tilewright as tw
from tilewright.lowering.probes.hoisting import with_loads_first
from tilewright.lowering.probes.placement import instrument
from tilewright.lowering.probes.plan import START, Activity, ReadClock, Tactics
from tilewright.runtime.profiling.builds import instrumented_build
from tilewright.runtime.profiling.samples import END, Selection
from tilewright.semantic.ir import ops

RUNS = [(case, target) for target in ("sm_90a", "sm_80") for case in all_cases() if not refusal(case.name, target)]
RUNS += [(case, "sm_100a") for case in all_cases("sm_100a")]
ORDERING = re.compile(r"\b(?:bar|barrier|mbarrier|fence|membar|wgmma|cp\.async|atom|red|setmaxnreg)\.[\w.:]+")


def probes_of(source, name=None, target="sm_90a", tactics=None, **statics):
    build = backends.kernel_of(source, name, target).build(**statics)
    return instrument(build.lowered, tactics or Tactics()).probes.probes


def waits_by_text(source, **options):
    """What the kernel waits for, other than loads and stores, by the text of the line."""
    found, lines = {}, source.splitlines()
    for probe in probes_of(source, **options):
        if probe.activity in (Activity.FULL, Activity.EMPTY, Activity.MMA, Activity.BARRIER):
            found.setdefault(lines[probe.line.number - 1].strip(), set()).add(probe.activity.value)
    return found


def ragged(lengths, **options):
    x, found = np.ones((len(lengths), 8192), np.float32), []
    case = Case("ragged", planted.SOURCE, None, None, kernel="ragged")
    results = backends.instrumented(case, {"x": x, "lengths": np.int32(lengths)}, found=found, **options)
    np.testing.assert_array_equal(results["y"], lengths)
    return found[0].probes.probes, found[1]


@pytest.mark.only_if(holds=lambda case, target: in_sample(f"{case.name} probes {target}", 9 if "90" in target else 20))
@pytest.mark.parametrize("case, target", RUNS, ids=lambda x: getattr(x, "name", x))
def test_results_are_right_and_each_warp_records_in_order(case, target):
    found = []
    case.check(partial(backends.instrumented, target=target, found=found))
    for lowered, samples in [found] if found else []:
        intervals = samples.intervals(lowered.program.warps)
        assert ((intervals.probe >= 0) & (intervals.probe < len(lowered.probes.probes))).all()
        assert (intervals.cycles > 0).all() and (intervals.start + intervals.cycles <= samples.cycles.max()).all()


@pytest.mark.only_if(holds=lambda case, target: in_sample(f"{case.name} footprint {target}", 20))
@pytest.mark.parametrize("case, target", RUNS, ids=lambda x: getattr(x, "name", x))
def test_the_footprint_build_marks_only_its_tensors(case, target):
    case.check(partial(backends.with_sectors_marked, target=target))


@pytest.mark.filterwarnings("error::tilewright.CompileWarning")
@pytest.mark.parametrize("name", ["matmul", "attention", "softmax"])
def test_probes_add_no_synchronization_shared_memory_or_spills(name):
    real = tw.compile(example(name), target="sm_90a")[name].build()
    before, probed = real.ir, instrumented_build(real, Tactics())
    assert "%clock" in probed.ptx and "%clock" not in real.ptx and probed.ir == before == real.ir
    assert Counter(ORDERING.findall(probed.ptx)) == Counter(ORDERING.findall(real.ptx)) != Counter()
    assert probed.shared_bytes == real.shared_bytes and not probed.binary.warnings


def test_samples_count_each_blocks_iterations():
    probes, samples = ragged([1024, 0, 5120])
    (counting,) = (number for number, probe in enumerate(probes) if probe.loop)
    assert probes[counting].loop.number == planted.line_of("the uneven loop")
    intervals = samples.intervals(4)
    assert [((intervals.probe == counting) & (intervals.block == b)).sum() for b in range(3)] == [4, 0, 20]
    assert (intervals.probe == START).sum() == (intervals.following == END).sum() == 12


def test_a_full_buffer_keeps_the_first_samples_and_counts_the_rest():
    (_, whole), (_, cut) = (ragged([8192, 1024], samples=room) for room in (1024, 14))
    np.testing.assert_array_equal(cut.wanted, whole.wanted)
    assert (cut.kept[0] == 14).all() and (cut.wanted[0] > 14).all() and (cut.kept[1] == whole.wanted[1]).all()
    for block in range(2):
        kept = cut.kept[block, 0]
        np.testing.assert_array_equal(*(x.readings["probe"][block, :, :kept] for x in (cut, whole)))
    intervals = cut.intervals(4)
    assert set(intervals.block[intervals.following == END]) == {1}


@pytest.mark.parametrize("blocks, including", [(1, 0), (7, 3), (1000, 0), (1000, 999), (4099, 77), (1 << 20, 12345)])
def test_a_selection_fits_and_names_the_blocks_that_the_kernel_records(blocks, including):
    selection = Selection.within(1 << 16, blocks, 4, 30, including)
    positions = np.arange(blocks, dtype=np.uint64) * np.uint64(selection.rate) + np.uint64(selection.phase)
    recorded = np.flatnonzero(positions % (1 << 32) < selection.rate)
    samples = selection.decode(np.zeros(selection.size_bytes, np.uint8))
    np.testing.assert_array_equal(samples.blocks, recorded)
    assert including in recorded and len(recorded) >= min(blocks, 50) and selection.size_bytes < 1.05 * (1 << 16)


@pytest.mark.parametrize("room", [50, 54, 64, 100, 128, 200])
def test_recorded_blocks_do_not_fall_in_step_with_the_grid(room):
    selection = Selection.within(room * 32, 256, 1, 0)
    blocks = selection.decode(np.zeros(selection.size_bytes, np.uint8)).blocks
    for period in (2, 3, 4):
        assert np.ptp(np.bincount(blocks % period, minlength=period)) <= 5


def test_waits_are_told_apart_without_their_names():
    found = waits_by_text(example("matmul_pingpong"))
    kinds = {text.partition("[")[0]: kinds for text, kinds in found.items() if "wait(" in text}
    assert kinds == {
        "wait(empty_bar": {"empty"},
        "wait(full_bar": {"full"},
        "wait(turn": {"barrier"},
        "wgmma_wait(1)": {"mma"},
        "wgmma_wait(0)": {"mma"},
    }


def test_a_ring_that_threads_fill_has_full_and_empty_stages():
    source = """from std import Ring
kernel k(x: &f32[N]) -> (y: f32[N]):
    launch grid=1
    ring = Ring.create(2, [f32[128]])
    specialize:
        role producer(warps=1):
            for at in range(0, N, 128):
                stage = ring.acquire()
                store(stage[0], 2 * load(x[at +: 128]))
                ring.publish()
        role consumer():
            for at in range(0, N, 128):
                stage = ring.take()
                store(y[at +: 128], load(stage[0]))
                ring.release()
"""
    found = waits_by_text(source)
    assert found["stage = ring.acquire()"] == {"empty"} and found["stage = ring.take()"] == {"full"}


def test_blackwell_waits_for_its_mmas_through_barriers():
    kinds = {(x.role, x.activity.value) for x in probes_of(example("matmul"), target="sm_100a")}
    waits = {role: {kind for other, kind in kinds if other == role} & {"full", "empty", "mma"} for role, _ in kinds}
    assert sorted(map(sorted, waits.values())) == [["empty"], ["empty", "full", "mma"], ["mma"]]
    assert [text[:9] for text, x in waits_by_text(example("matmul"), target="sm_100a").items() if "mma" in x] == [
        "acc = dot"
    ]


def test_a_wait_that_the_compiler_made_belongs_to_its_dot_or_load():
    for target in ("sm_80", "sm_90a"):
        found = waits_by_text(example("attention"), target=target)
        assert not any("full" in kinds for text, kinds in found.items() if text.startswith("for "))
    found = waits_by_text(example("attention"))
    assert {text.partition(" =")[0] for text, kinds in found.items() if "mma" in kinds} == {"scores", "acc"}


LOADS = """kernel k(x: &f32[4, 1024], y: &mut f32[4, 1024], at: &i32[1]):
    launch grid=1
    store(y[0], exp(load(x[0])))
    a = load(x[1])
    store(y[1], a + sum(a))
    b = load(y[0])
    store(y[2], b + load(x[load(at[0])]))
"""


@pytest.mark.parametrize(
    "budget, wanted",
    [(64, "x3 x4 store store y6 at7 x7 store"), (8, "x3 store x4 store y6 at7 x7 store")],
)
def test_loads_move_up_within_the_budget_but_not_past_a_store_that_they_may_read(budget, wanted):
    lowered = tw.compile(LOADS, target="sm_90a").k.build().lowered
    body = lowered.program.body
    order = with_loads_first(body, lowered, budget)
    assert Counter(order) == Counter(body.ops)
    for at, op in enumerate(order):
        assert all(x.producer is None or x.producer in order[:at] for x in op.operands)
    accesses = [op for op in order if isinstance(op, (ops.Load, ops.Store))]
    found = " ".join(f"{op.view.memory.name}{op.span.position[0]}" if op.results else "store" for op in accesses)
    assert found == wanted


def test_a_load_that_is_fetched_ahead_is_awaited_in_the_next_iteration():
    source = """kernel k(x: &f32[N]) -> (y: f32[128]):
    launch grid=1
    total, ahead = zeros(f32[128]), zeros(f32[128])
    for at in range(0, N, 128):
        total += ahead
        ahead = load(x[at +: 128])
    store(y, total)
"""
    probes = probes_of(source, tactics=Tactics(hoisting_budget=0))
    assert [(x.activity.value, x.line.number) for x in probes[1:4]] == [("load", 6), ("work", 5), ("load", 6)]


def test_a_load_that_is_only_reshaped_stays_in_flight():
    source = """kernel k(x: &f32[128], n: i32) -> (y: f32[1, 128]):
    bias = load(x)[None, :]
    v = full(f32[1, 128], 0.5)
    for i in range(n):
        v = v * v + 0.1
    store(y, v + bias)
"""
    found = [(x.activity.value, x.line.number) for x in probes_of(source)]
    assert found[found.index(("work", 5)) + 1] == ("load", 2)


def test_a_loop_that_starts_from_a_load_waits_for_it_once():
    source = """kernel k(x: &f32[128], n: i32) -> (y: f32[128]):
    v = load(x)
    for i in range(n):
        v = v * v + 0.1
    store(y, v)
"""
    lowered = instrument(tw.compile(source, target="sm_90a").k.build().lowered, Tactics())
    (loop,) = (op for op in lowered.program.body.ops if isinstance(op, ops.Loop))
    readings = {body: [x for x in steps if isinstance(x, ReadClock)] for body, steps in lowered.probes.steps.items()}
    assert [lowered.probes.probes[x.probe].activity for x in readings[loop.body]] == [Activity.WORK]
    assert [x.awaited for x in readings[lowered.program.body] if x.awaited] == [loop.initial]


@pytest.mark.parametrize("untimed", [(), (("kernel", None, Activity.LOAD),)])
def test_a_load_with_bank_conflicts_is_awaited_before_the_next_line(untimed):
    source = """kernel k(x: &f32[128, 32]) -> (y: f32[128]):
    s = shared(f32[128, 32], layout=swizzled(1, 1, 1, [1, 0]))
    store(s, load(x))
    v = load(s[:, 3], layout=blocked([1], [32], [4], [0]))
    store(y, v * v + 1)
"""
    lowered = instrument(tw.compile(source, target="sm_90a").k.build().lowered, Tactics(untimed=untimed))
    readings = [x for x in lowered.probes.steps[lowered.program.body] if isinstance(x, ReadClock)]
    (after,) = (x.probe for x in readings if any(value.shape == (128,) for value in x.awaited))
    first = lowered.program.span.line
    assert [x.line.number - first for x in lowered.probes.probes[after - 1 : after + 1]] == [3, 4]


@pytest.mark.parametrize("view, last", [("s[:, i % 32]", (6, False)), ("s[i % 4, :]", (7, True))])
def test_behind_bank_conflicts_the_store_of_the_samples_counts_for_their_line(view, last):
    source = f"""kernel k(x: &f32[128, 128], n: i32) -> (y: f32[128]):
    s = shared(f32[128, 128], layout=swizzled(1, 1, 1, [1, 0]))
    store(s, load(x))
    total = zeros(f32[128], layout=blocked([1], [32], [4], [0]))
    for i in range(n):
        v = load({view})
        total += v
    store(y, total)
"""
    probe = probes_of(source)[-2]
    assert (probe.line.number, probe.is_divided) == last


def test_untimed_waits_get_no_probes_and_still_count_their_bytes():
    fine = probes_of(planted.SOURCE, "ragged")
    untimed = tuple((x.role, x.line, x.activity) for x in fine if x.activity is Activity.LOAD)
    coarse = probes_of(planted.SOURCE, "ragged", tactics=Tactics(untimed=untimed))
    assert untimed and Activity.LOAD not in {x.activity for x in coarse}
    assert [sum(x.bytes for x in probes) for probes in (fine, coarse)] == [
        2 * 1024 + 2
    ] * 2  # A load in the loop, and one before.
    ragged([2048, 1024], tactics=Tactics(untimed=untimed))
