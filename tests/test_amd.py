"""The emulator runs the code for AMD's chips, and notices bugs that are planted in it."""

import re
import zlib
from unittest import mock

import backends
import numpy as np
import pytest
from cases import EXAMPLES, Case
from cases.amd import CHIPS, cases_for
from click.testing import CliRunner
from emulator import Fault
from emulator.amd import decode
from fuzz import trials
from fuzz.trials import emulated
from mlir import ir
from refusals import assert_refused, refusal
from sampling import THOROUGH, in_sample

import tilewright as tw
from tilewright.lowering.backends.amd.context import HANDLERS
from tilewright.lowering.schedule.caution import amd_levels
from tilewright.runtime.builds import build as builds
from tilewright.semantic.ir import ops
from tilewright.semantic.ir.core import OPS
from tilewright.targets import TARGETS
from tilewright.tools.cli import tile

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")

CASES = {chip: {case.name: case for case in cases_for(chip)} for chip in CHIPS}
PLAIN_EXAMPLES = {path.read_text(): path.name for path in EXAMPLES.rglob("*.tile") if not refusal(path.name, "gfx942")}
EXAMPLE_CASES = {
    (case.source, case.kernel): name
    for name, case in reversed(CASES["gfx1201"].items())
    if case.source in PLAIN_EXAMPLES and not re.search(r"-0\b|x0\b|-0x", name)
}
"""For each kernel of each plain example, the name of its first case that is not empty."""


def has_turn(name, chip):
    return THOROUGH or name.startswith(chip) or CHIPS[zlib.crc32(name[::-1].encode()) % len(CHIPS)] == chip


def sample(purpose, one_in, always=()):
    """Cases that their chips take, each on one chip."""
    found = [(chip, name) for chip in CHIPS for name in CASES[chip] if has_turn(name, chip) and not refusal(name, chip)]
    chosen = [(chip, name) for chip, name in found if name in always or in_sample(f"{name} {purpose}", one_in)]
    return pytest.mark.parametrize("case", [pytest.param(CASES[x][name], id=f"{name} on {x}") for x, name in chosen])


def kernel(chip, signature, *lines, launch="grid=1", **arguments):
    source = f"kernel k{signature}:\n" + "".join(f"    {line}\n" for line in (f"launch {launch}", *lines))
    return Case("k", source, lambda rng: dict(arguments), None, target=chip)


@sample("emulated", 3, always=EXAMPLE_CASES.values())
def test_emulated(case):
    case.check(emulated)


def test_every_plain_example_is_among_them():
    assert {PLAIN_EXAMPLES[source] for source, _ in EXAMPLE_CASES} == set(PLAIN_EXAMPLES.values())


@sample("simulated", 30)
def test_simulated_as_written_and_rewritten(case):
    case.check(backends.simulated_both_ways)


@sample("assembled", 90)
def test_the_code_object_is_made_from_a_right_program(case):
    """A kernel that spills is lowered again, and the emulator then gets that program."""
    if not (plan := backends.plan_of(case, case.arguments(), case.target)).is_empty:
        assert plan.build(assemble=True).hsaco.startswith(b"\x7fELF")
    case.check(emulated)


@pytest.mark.parametrize(("name", "chip"), [("attention-200x64-causal", "gfx1100"), ("matmul-f16-33x47x51", "gfx950")])
def test_each_way_to_avoid_a_spill(name, chip):
    case = CASES[chip][name]
    for caution in amd_levels(backends.plan_of(case, case.arguments(), chip).program)[1:]:
        with mock.patch.object(builds.Build, "_caution", caution):
            case.check(emulated)


@pytest.mark.parametrize("chip", CHIPS)
def test_no_zero_is_added_to_a_product_that_is_rounded_to_f16(chip):
    """That would make -0 positive. LLVM does it while choosing instructions, which the emulator does not see."""
    signature = "(x: &f32[512], h: &f16[512], q: &u8[256]) -> (y: f16[3, 512])"
    values = "(load(x) * 3).to(f16)", "div_approx(load(h), load(h) + 1)", "unpack_fp4(load(q), f16)"
    lines = (f"store(y[{i}, :], {value})" for i, value in enumerate(values))
    case = kernel(chip, signature, *lines, x=np.ones(512, "f4"), h=np.ones(512, "f2"), q=np.ones(256, "u1"))
    assert not re.findall(r"v_fma_mix\w+ .*, 0\b", backends.plan_of(case, case.arguments(), chip).build().asm)


@pytest.mark.parametrize("chip", CHIPS)
def test_refusals(chip):
    for name, case in CASES[chip].items():
        if (code := refusal(name, chip)) and has_turn(name, chip):
            assert_refused(code, lambda: backends.plan_of(case, case.arguments(), chip).build().lowered)  # noqa: B023


RANDOM = [("ops", seed) for seed in range(200 if THOROUGH else 32)]
RANDOM += [
    (name, seed) for name in list(trials.GENERATORS)[1:] for seed in range(8) if THOROUGH or seed == len(name) % 4
]


@pytest.mark.parametrize(("generator", "seed"), RANDOM)
def test_random_kernels(generator, seed):
    trials.check(trials.kernel_for(generator, seed, "emulator", CHIPS[seed % len(CHIPS)]), "emulator")


@pytest.mark.parametrize("chip", CHIPS[::3])
def test_printing_and_assertions_reach_the_log(chip, capsys):
    case = CASES[chip]["talkative"]
    backends.simulated(case, case.arguments())
    wanted = capsys.readouterr().out
    emulated(case, case.arguments())
    assert capsys.readouterr().out == wanted != ""
    with pytest.raises(tw.LaunchError, match=r"block \(1, 0, 0\), at element 2: too large"):
        emulated(case, {"x": np.arange(16, dtype="i4").reshape(2, 8) * 30})


@pytest.mark.parametrize("limits", [(8, 6, 2), (8, 8, 8)], ids=["folded", "plain"])
@pytest.mark.parametrize("chip", CHIPS[1:3])
def test_a_grid_runs_each_block_once(chip, limits, monkeypatch):
    monkeypatch.setitem(vars(TARGETS[chip]), "grid_limits", limits)
    line = "atomic_add(y[program_id(0), program_id(1), program_id(2)], num_programs(1) * 10 + num_programs(2))"
    case = kernel(chip, "() -> (y: i64[3, 5, 3] = 0)", line, launch="grid=(3, 5, 3)")
    assert backends.plan_of(case, {}, chip).specialization.folded == (limits[2] == 2)
    assert (emulated(case, {})["y"] == 53).all()


@pytest.fixture
def plant(monkeypatch):
    """From now on, each match of the pattern in the text of the MLIR is replaced. There must be one."""

    def planting(pattern, replacement):
        def edited(module, chip):
            text, made = re.subn(pattern, replacement, str(module))
            assert made, f"nothing matches {pattern}"
            return decode(ir.Module.parse(text, module.context), chip)

        monkeypatch.setattr(backends, "decode_amd", edited)

    return planting


def fault_of(case):
    with pytest.raises(Fault) as caught:
        emulated(case, case.arguments())
    return str(caught.value)


SOFTMAX, MATMUL = "softmax-f32-3x1000", "matmul-f16-33x47x51"


@pytest.mark.parametrize(
    ("chip", "name", "pattern", "replacement"),
    [
        pytest.param("gfx942", SOFTMAX, r'(bpermute"\()%\d+', r"\1%c0_i32", id="bpermute"),
        pytest.param("gfx1100", SOFTMAX, r'(bpermute"\()%\d+', r"\1%c0_i32", id="the other row"),
        pytest.param("gfx1201", SOFTMAX, f"constant {0b10_11_00_01} :", f"constant {0b11_10_01_00} :", id="dpp"),
        pytest.param("gfx950", MATMUL, r'(mfma\S+"\()(%\d+), (%\d+)', r"\1\3, \2", id="mfma"),
        pytest.param("gfx1201", MATMUL, r'(wmma\S+"\()(%\d+), (%\d+)', r"\1\3, \2", id="wmma"),
    ],
)
def test_a_wrong_lane_gives_a_wrong_answer(plant, chip, name, pattern, replacement):
    CASES[chip][name].check(emulated)
    plant(pattern, replacement)
    with pytest.raises(AssertionError, match="Not equal"):
        CASES[chip][name].check(emulated)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        pytest.param(r".*s\.barrier.*\n", "", id="no barrier"),
        pytest.param(r"s\.barrier", "wave.barrier", id="a warp's barrier"),
        pytest.param(r".*fence.* release.*\n", "", id="no release"),
        pytest.param(r".*fence.* acquire.*\n", "", id="no acquire"),
        pytest.param('"workgroup"', '"wavefront"', id="a warp's fences"),
        pytest.param('"local"', '"global"', id="fences for the other memory"),
    ],
)
@pytest.mark.parametrize("chip", CHIPS[::2])
def test_shared_memory_needs_a_barrier_between_fences(plant, chip, pattern, replacement):
    plant(pattern, replacement)
    assert re.match("race: .* of the shared memory", fault_of(CASES[chip]["through-shared"]))


@pytest.mark.parametrize("warps", [1, 4])
def test_a_fence_for_lds_orders_no_global_memory(plant, warps):
    lines = "store(y, load(x))", "store(z, load(y[255 - arange(256)]))"
    signature, launch = "(x: &f32[256]) -> (y: f32[256], z: f32[256])", f"grid=1, warps={warps}"
    case = kernel("gfx942", signature, *lines, launch=launch, x=np.ones(256, "f4"))
    assert emulated(case, case.arguments())["z"].all()
    plant(r"(llvm\.fence \S+ \w+)", r'\1 {llvm.mmra = #llvm.mmra_tag<"amdgpu-synchronize-as":"local">}')
    assert re.match("race: .* of `y`", fault_of(case))


ADD, BACKWARDS, TF32 = "add-f32-3001", "add-f32-3000-reversed", "mma-f32-f32-32x16x16-4"
ERRORS = {
    "no bounds check": ("gfx942", ADD, r"(arith\.select %\d+, (%\d+), )%c-2147483648_i32", r"\1\2", "address"),
    "no check of a pointer": ("gfx1201", BACKWARDS, r"arith\.cmpi slt.*", "arith.constant true", "address"),
    "too large a buffer": ("gfx950", ADD, f"constant {2**31 - 1} : i64", f"constant {2**32 - 1} : i64", "address"),
    "CDNA's descriptor": ("gfx1100", ADD, r"constant 8\d{8} : i32", "constant 159744 : i32", "range check"),
    "not uniform": ("gfx942", SOFTMAX, r'(readfirstlane"\()%\d+(\) : \(i32)', r"\1%0\2", "differs between"),
    "no tf32": ("gfx950", TF32, "16x16x4f32", "16x16x8.xf32", "the chip has no"),
}


@pytest.mark.parametrize(("chip", "name", "pattern", "replacement", "phrase"), ERRORS.values(), ids=ERRORS)
def test_a_planted_error_is_a_fault(plant, chip, name, pattern, replacement, phrase):
    case = CASES[chip][name]
    plant(pattern, replacement)
    assert phrase in fault_of(case)


def test_both_halves_of_a_warp_give_rdna_3_the_same_operands(plant):
    own = "%own = arith.uitofp %0 : i32 to f16\n%edited = llvm.insertelement %own, \\2[%c0_i32 : i32] : vector<16xf16>"
    plant(r'(?s)(%\d+ = llvm\.call_intrinsic "\S+wmma\S+"\()(%\d+)(.*)', own + r"\n\1%edited\3")
    assert "the two halves" in fault_of(CASES["gfx1100"][MATMUL])


_TILE = "s = shared(f16[128, 64])"
WITHOUT_HANDLERS = {
    (ops.Arrive, ops.Wait, ops.CopyArrive): "b = mbarriers(1); arrive(b[0]); wait(b[0], 0); copy_arrive(b[0])",
    (ops.TmaLoad,): f"{_TILE}; b = mbarriers(1); tma_load(s, x, b[0])",
    (ops.TmaStore,): f"{_TILE}; tma_store(x, s)",
    (ops.TmaStoreWait,): "tma_store_wait(0)",
    (ops.ProxyFence,): "fence_async()",
    (ops.CopyAsync,): f"{_TILE}; copy_async(s, x)",
    (ops.CopyCommit,): "copy_commit()",
    (ops.CopyWait,): "copy_wait(0)",
    (ops.ClusterSync,): "cluster_sync()",
    (ops.Wgmma,): f"{_TILE}; wgmma(s, s.T)",
    (ops.WgmmaWait,): "wgmma_wait(0)",
    (ops.InlinePtx,): 'inline_ptx("mov.b32 $0, $1;", u32(1))',
    (ops.Specialize,): "specialize:;     role only():;         store(x, load(x))",
    (ops.Tmem, ops.TmemAlias, ops.TmemLoad, ops.TmemStore, ops.Tcgen05Copy, ops.Tcgen05Mma): "tmem(f32[128, 64])",
    (ops.Tcgen05Commit,): "tcgen05_commit(mbarriers(1)[0])",
}
"""The statements that make each op, or the barriers or tensor memory that it cannot do without."""


def test_every_op_has_a_handler_or_is_refused(tmp_path):
    rewritten = {ops.Dot, ops.Gather, ops.Histogram, ops.OuterProducts}
    assert set(OPS) - set(HANDLERS) - rewritten == {op for group in WITHOUT_HANDLERS for op in group}
    for number, lines in enumerate(WITHOUT_HANDLERS.values()):
        case = kernel(CHIPS[number % len(CHIPS)], "(x: &mut f16[128, 64])", *lines.split("; "))
        (path := tmp_path / f"{number}.tile").write_text(case.source)
        done = CliRunner().invoke(tile, ["check", str(path), "--target", case.target], catch_exceptions=False)
        assert done.exit_code == 1 and set(re.findall(r"E\d{4}", done.output)) == {"E0401"}, done.output
