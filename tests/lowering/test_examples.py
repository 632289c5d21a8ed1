"""What the examples compile to. Speed itself is measured in `benchmarks/`."""

import re
import warnings

import numpy as np
import pytest
from cases import EXAMPLES, example, target_of
from cases.examples import CASES
from compiling import build, ops_of, synchronization

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.lang.source import Source, Span
from tilewright.lowering.backends.nvidia.assembler import warnings_in
from tilewright.semantic.ir import ops

KERNELS = [
    (path.name, name)
    for path in sorted(EXAMPLES.glob("*.tile"))
    for name in re.findall(r"^kernel (\w+)", path.read_text(), re.MULTILINE)
]


def built(file, kernel, **statics):
    return getattr(tw.load(EXAMPLES / file, target=target_of((EXAMPLES / file).read_text())), kernel).build(**statics)


def global_accesses(ptx):
    return re.findall(r"\b(?:ld|st)\.global\S*", ptx)


@pytest.mark.parametrize(("file", "kernel"), KERNELS)
def test_assembles_with_no_spill_and_no_note(file, kernel):
    result = built(file, kernel, **({"BLOCK": 4096} if file == "softmax.tile" else {}))
    assert result.cubin.startswith(b"\x7fELF")
    assert result.binary.warnings == ()


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_a_producer_has_registers_for_the_indices_of_a_convolution(target):
    assert tw.load(EXAMPLES / "conv2d.tile", target=target).conv2d.build(STRIDE=2, PAD=1).binary.warnings == ()


@pytest.mark.parametrize("case", [c for c in CASES if c.name.startswith("matmul_hopper")], ids=lambda c: c.name)
def test_changed_matmul_assembles_cleanly(case):
    assert (
        tw.compile(case.source, target="sm_90a").matmul.build(**case.arguments(), **case.statics).binary.warnings == ()
    )


@pytest.mark.parametrize(
    ("file", "kernel", "statics"),
    [
        ("add.tile", "add", {}),
        ("add.tile", "add", {"T": "bf16"}),
        ("softmax.tile", "softmax", {"T": "bf16", "BLOCK": 4096}),
        ("transpose.tile", "transpose", {}),
        ("transpose.tile", "transpose", {"T": "i8"}),
        ("transpose.tile", "transpose_explicit", {}),
    ],
)
def test_every_global_access_moves_16_bytes(file, kernel, statics):
    accesses = global_accesses(built(file, kernel, **statics).ptx)
    assert accesses and all(access.endswith(".v4.b32") for access in accesses)


def test_transpose_has_one_conversion_free_of_bank_conflicts():
    lowered = built("transpose.tile", "transpose").lowered
    (conversion,) = ops_of(ops.ConvertLayout, lowered.program.body)
    plan = lowered.exchanges.conversion(conversion.x.layout, conversion.result.layout, conversion.x.dtype)
    assert (plan.write.conflicts, plan.read.conflicts) == (0, 0)


def test_matmul_has_no_barrier_in_its_k_loop():
    lowered = built("matmul_hopper.tile", "matmul").lowered
    (specialize,) = ops_of(ops.Specialize, lowered.program.body)
    producer, consumer = specialize.roles
    tiles, depth = ops_of(ops.Loop, consumer.body)
    assert synchronization(depth.body) == ["wait", "wgmma", "arrive"]
    epilogue = ["tma_store_wait", "sync_threads", "store", "fence_async", "sync_threads", "tma_store"]
    assert synchronization(tiles.body)[3:] == ["arrive", *epilogue * 4]
    assert lowered.roles.partitions[producer.body].elected
    assert lowered.conversions == []


def test_the_steps_of_a_wgmma_share_one_piece_of_assembly():
    (piece,) = (line for line in built("matmul_hopper.tile", "matmul").mlir.splitlines() if "mma_async" in line)
    assert piece.count("mma_async") == 4 and piece.count("=&f") == 128


def test_matmul_uses_the_widest_instructions():
    ptx = built("matmul_hopper.tile", "matmul").ptx
    assert re.findall(r"wgmma\.mma_async\S*?\.(m\d+n\d+k\d+)", ptx) == ["m64n256k16"] * 4
    assert ptx.count("stmatrix.sync.aligned.m8n8.x4") == 16 and "st.shared" not in ptx
    assert ptx.count("mbarrier::complete_tx") == 2
    assert sorted(re.findall(r"setmaxnreg\.(\w+)\S+\s+(\d+)", ptx)) == [("dec", "40"), ("inc", "232")]


def test_source_lines_reach_the_cubin():
    result, lines = built("add.tile", "add"), example("add").splitlines()
    store = next(number for number, line in enumerate(lines, 1) if "store(" in line)
    assert re.search(rf"\.loc\s+1 {store} ", result.ptx)
    assert b".debug_line" in result.cubin and b"add.tile" in result.cubin


def test_a_spill_is_a_warning_in_plain_words():
    source = """
    kernel k(x: &f32[16384]) -> (y: f32[16384]):
        launch grid=1, warps=1
        v = load(x[:])
        store(y[:], v * sum(v, axis=0))
    """
    with pytest.warns(tw.CompileWarning, match="does not fit in its registers"):
        assert build(source).cubin


def test_notes_from_ptxas_become_warnings():
    log = (
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to"
        " function call in the function 'tile_k'\nptxas info    : (C7505) Potential Performance Loss: 'setmaxnreg'"
        " ignored to allow debugging\n    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
    )
    serialized, ignored = warnings_in(log, Span(Source.of("kernel k"), 7, 8))
    assert serialized.code is Code.SERIALIZED and "wait for one another" in serialized.message
    assert "C7510" in serialized.notes[0] and "tile_k" not in serialized.notes[0]
    assert "`registers=`" in ignored.message


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_100a", "sm_120"])
def test_plain_kernels_assemble_for_other_targets(target):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = tw.load(EXAMPLES / "matmul.tile", target=target).matmul.build(BN=128)
        wanted = ("tcgen05.mma", "tcgen05.ld") if target == "sm_100a" else ("mma.sync", "ldmatrix")
        assert result.cubin and all(instruction in result.ptx for instruction in wanted)


def test_builds_are_the_same_every_time():
    first, second = (tw.compile(example("attention")).attention.build().mlir for _ in range(2))
    assert first == second


def test_an_unaligned_result_does_not_serialize_the_mmas():
    a = np.zeros((256, 64), np.float16)
    kernel = tw.load(EXAMPLES / "matmul_cluster.tile", target="sm_90a").matmul
    assert kernel.build(a=a, b=a[:255]).binary.warnings == ()
