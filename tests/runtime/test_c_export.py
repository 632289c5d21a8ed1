"""The launcher in C, held against the one in Python."""

import random
import shutil
import subprocess
from copy import copy
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
import skips
from cases import EXAMPLES
from click.testing import CliRunner
from exported import HERE, STREAM, STRICT, Exported, gcc
from kernel_texts import kernel_of, kernels

import tilewright as tw
from tilewright.runtime.aot.bundles.configs import read_config
from tilewright.runtime.builds import build as builds
from tilewright.runtime.calls.overlap import check_overlaps
from tilewright.runtime.devices.cuda import driver
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray
from tilewright.runtime.frameworks.arrays import NUMPY, ArrayInfo
from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BF16, F16, F32, I32, U8
from tilewright.semantic.ir.size_expressions import evaluate
from tilewright.tools.cli import tile

COMPILE = builds.Build._read_or_compile
A, B, C = (n << 44 for n in (1, 2, 3))
ARITHMETIC = """
kernel k[T: dtype](a: T, b: T, f: f32) -> (
    r0: T[1] = a // b, r1: T[1] = a % b, r2: T[1] = cdiv(a, b), r3: T[1] = a * b - a + 3, r4: T[1] = a << b,
    r5: T[1] = a >> b, r6: T[1] = next_pow2(a), r7: T[1] = maximum(abs(a), ~b) ^ minimum(a, b), r8: T[1] = f.to(T),
    r9: bool[2] = a < b or not a != 0, r10: f64[3] = maximum(f * 2, a.to(f32) / 4).to(f64), r11: bf16[3] = 1.5,
    r12: T[1] = popcount(a) + clz(a) * ctz(b), r13: T[1] = a if f > 0 else b
):
    launch grid=0
"""
AWKWARD = """
kernel main(int: &f32[NULL], errno: &mut f32[EOF + 1], stream: f32, linux: bool, tw_here: f16) -> (static: f32[NULL]):
    launch grid=1
    require NULL > 4, "*/ %s%n \\" ??/ \\\\ caf\u00e9\\n"
    assert stream > 0, "/* %d \\" \u2603"
    if linux:
        store(static[0], load(int[0]) + load(errno[0]) + tw_here.to(f32))
"""


def dense(dtype, shape, address):
    return ArrayInfo.row_major(dtype, shape, 0, address)


def run(*arguments, status=0):
    done = CliRunner().invoke(tile, ["build", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


@pytest.fixture
def both(monkeypatch, tmp_path):
    """Makes a call in Python and in C, and compares all that the two drivers are given."""
    gpu, made = fake_cuda.install(monkeypatch), {}
    gpu.on_launch = lambda launch: None
    template = DeviceArray(U8, (1,))

    def call(kernel, **values):
        arrays = dict(values)
        for name in (name for name, value in values.items() if isinstance(value, ArrayInfo)):
            arrays[name] = copy(template)
            arrays[name].memory = values[name]
        kernel(**arrays)
        theirs = gpu.launches[-1]
        if (build := theirs.build) not in made:
            made[build] = Exported(builds.Build(build.instance, build.specialization, COMPILE(build)), tmp_path)
        assert (exported := made[build])(**values) is None
        sizes, stream, cooperative, slots = exported.launch(fake_cuda._decode)
        for slot, found in slots.items():
            if hasattr(found, "address") and values[exported.interface.tensor_maps[slot.index].tensor].is_empty:
                found.address = theirs.slots[slot].address  # each launcher has spare memory of its own
        assert sizes == (*theirs.grid, exported.interface.threads, 1, 1, exported.interface.shared_bytes)
        assert (stream, cooperative, slots) == (STREAM, theirs.cooperative, theirs.slots)
        return exported

    return call


def test_tensor_maps_and_what_is_refused(both):
    kernel = kernel_of("matmul_hopper")
    good = {"a": dense(BF16, (300, 200), A), "b": dense(BF16, (520, 200), B), "c": dense(BF16, (300, 520), C)}
    both(kernel, a=dense(BF16, (0, 200), 0), b=good["b"], c=dense(BF16, (0, 520), 0))
    both(kernel, a=dense(BF16, (1, 200), A), b=ArrayInfo.of(BF16, (8, 200), (256, 1), B, 0), c=dense(BF16, (1, 8), C))
    exported = both(kernel, **good)
    launches = exported.number("launches").value
    for changes, words in [
        ({"b": dense(BF16, (520, 192), B)}, "axis 1 of `b` must be 200, and is 192"),
        ({"a": dense(BF16, (300, 0), A), "b": dense(BF16, (520, 0), B)}, "requires `K > 0"),
        ({"a": dense(BF16, (300, 200), A + 2)}, "address of `a` aligned to 16 bytes"),
        ({"a": dense(BF16, (300, 200), 0)}, "`a` is a null pointer"),
        ({"a": ArrayInfo.of(BF16, (300, 200), (1, 304), A, 0)}, "stride of axis 0 of `a` to be aligned"),
        ({"a": ArrayInfo.of(BF16, (300, 200), (400, 2), A, 0)}, "stride of axis 1 of `a` to be 1"),
        ({"a": ArrayInfo.of(BF16, (300, 200), (-200, 1), A, 0)}, "to be positive"),
        ({"a": ArrayInfo.of(BF16, (300, 200), (1 << 62, 1), A, 0)}, "further than any memory"),
        ({"a": ArrayInfo(BF16, (-1, 200), (200, 1), A, 0)}, "has the extent -1"),
        ({"b": dense(BF16, (4, 200), B), "c": dense(BF16, (300, 4), C)}, "multiple of 8 elements, and it is 4"),
        ({"a": dense(BF16, (1 << 31, 200), A)}, "the dimension `M` is 2147483648"),
        ({"c": dense(BF16, (300, 520), A + 1600)}, "`c` is written, and overlaps `a`"),
        ({"c": ArrayInfo.of(BF16, (300, 520), (8, 1), C, 0)}, "`c` is written, and overlaps itself"),
    ]:
        assert words in exported(**good | changes)
    assert exported.number("launches").value == launches and exported.number("loads").value == 1


@pytest.mark.parametrize("depth", [64, 72], ids=["persistent", "paired"])
def test_a_persistent_grid(both, depth):
    kernel = kernel_of("matmul")
    for rows in (256, 8192):
        shapes = {"a": (rows, depth), "b": (depth, 512), "c": (rows, 512)}
        exported = both(kernel, **{x: dense(BF16, shape, at) for (x, shape), at in zip(shapes.items(), (A, B, C))})
    assert exported.interface.blocks_per_sm
    odd = exported(a=dense(BF16, (128, depth), A), b=dense(BF16, (depth, 512), B), c=dense(BF16, (128, 512), C))
    assert odd is None if depth == 64 else "must be even" in odd


def test_folded_and_resident_grids(both):
    m, x = kernels(), dense(I32, (1,), A)
    plain = both(m.blocks, x=x, a=3, b=4, c=5)
    assert "needs a folded build" in plain(x=x, a=1, b=70_000) and "negative" in plain(x=x, a=-1)
    assert plain(x=x, a=0) is None and plain.number("launches").value == 1
    both(m.blocks, x=x, a=3, b=70_001)
    assert "more blocks than" in both(m.blocks, x=x, a=50_000, b=70_001, c=3)(x=x, a=1 << 30, b=1 << 30)
    assert "at once" in both(m.resident, x=x, count=2)(x=x, count=10_000)
    assert "the cluster's" in both(m.pairs, x=x, count=2)(x=x, count=3)


def test_scalars_strides_and_the_same_view(both):
    m, x = kernels(), ArrayInfo.of(F16, (100,), (-3,), A + 2, 0)
    exported = both(m.scale, x=x, by=0.3, bias=dense(F16, (100,), B), y=x)
    assert "same view as `x`" in exported(x=x, by=1, bias=dense(F16, (100,), B), y=x._replace(address=C))


def test_a_family_target_loads_only_in_its_family(tmp_path):
    exported = Exported(kernels(target="sm_100f").blocks.build(), tmp_path)
    for major, minor in (9, 0), (10, 1), (11, 0), (10, 3):
        exported.number("major").value, exported.number("minor").value = major, minor
        refusal = exported(x=dense(I32, (1,), A), a=1)
        assert refusal is None if minor == 3 else f"compute capability {major}.{minor}" in refusal


def test_loading(tmp_path):
    exported = Exported(kernels(target="sm_90a").blocks.build(), tmp_path)
    call = {"x": dense(I32, (1,), A), "a": 1}
    exported.number("has_context").value = 0
    assert "no CUDA context" in exported(**call)
    exported.number("has_context").value, exported.number("major").value = 1, 8
    assert "is for sm_90a, and the GPU has compute capability 8.0" in exported(**call)
    exported.number("major").value, exported.number("rejects_cubins").value = 9, 1
    assert exported(**call) is None and exported.number("loads").value == 2
    exported.number("has_context").value = 2
    assert exported(**call) is None and exported.number("loads").value == 4


@pytest.mark.parametrize("name", ["i64", "i8", "u32", "u64"])
def test_expressions_follow_the_languages_rules(name, tmp_path):
    exported = Exported(tw.compile(ARITHMETIC, target="sm_90a").k.build(T=name), tmp_path)
    a, _, _, *results = exported.program.parameters
    low, high = (dtype := a.value.dtype).limits
    edges = [x for x in (low, -7, -1, 0, 1, 2, 7, 63, 64, high) if x >= low]
    floats = random.Random(0)
    for a, b in ((a, b) for a in edges for b in edges):
        f = float(np.float32(floats.choice([-1e30, -2.5, 0, 100.9, 1e30, np.nan])))
        arrays = {x.name: np.full(x.extents, 99, x.value.dtype.numpy) for x in results}
        assert exported(a=a, b=b, f=f, **{key: NUMPY.memory(key, x) for key, x in arrays.items()}) is None
        for x in results:
            wanted = evaluate(x.fill, {"a": (a, dtype), "b": (b, dtype), "f": (f, F32)})
            wanted = np.full(x.extents, numerics.from_number(wanted, x.value.dtype))
            np.testing.assert_array_equal(arrays[x.name], wanted, f"{x.span.text} of {a}, {b}, {f}")


def test_overlaps_are_exactly_those_that_python_finds(tmp_path):
    module = tw.compile("kernel k(x: &u8[A, B], y: &mut i32[C, D, E]):\n    launch grid=1", target="sm_90a")
    loose = {"contiguous": None, "any_strides": True}
    exported, draw = Exported(read_config(module, {"x": loose, "y": loose}, None, {}).build, tmp_path), random.Random(0)
    outcomes = set()
    for _ in range(1500):
        tensors = {}
        for name, dtype, rank in (("x", U8, 2), ("y", I32, 3)):
            shape = tuple(draw.randint(1, 4) for _ in range(rank))
            strides = tuple(draw.randint(-12, 12) for _ in range(rank))
            tensors[name] = ArrayInfo.of(dtype, shape, strides, A + 4 * draw.randint(0, 12), 0)
        try:
            wanted = check_overlaps(tensors, {"y"}) or None
        except tw.LaunchError as fault:
            wanted = str(fault)
        found = exported(**tensors)
        assert found is None if wanted is None else wanted.startswith(found), tensors
        outcomes.add(found)
    assert len(outcomes) == 3


def test_names_and_messages_stay_text(tmp_path):
    (source := tmp_path / 'a*/"b"\n\u00e9??/ %s\\.tile').parent.mkdir(parents=True)
    source.write_text(AWKWARD)
    run(source, "--target", "sm_90a", "-o", output := tmp_path / 'out "\n\u00e9.c')
    gcc("-std=c11", "-O2", "-pedantic", *STRICT, "-c", output, "-o", tmp_path / "out.o")
    if shutil.which("g++"):
        gcc(*STRICT, "-fsyntax-only", "-x", "c++", output.with_suffix(".h"), command="g++")
    exported = Exported(tw.load(source, target="sm_90a").main.build(), tmp_path)

    def call(size):
        tensors = {x: dense(F32, (size,), at) for x, at in (("int", A), ("errno", B), ("static", C))}
        return exported(**tensors, stream=1.0, linux=True, tw_here=2.0, EOF=size - 1)

    assert call(4) == '`main` requires `NULL > 4`: */ %s%n " ??/ \\ caf\u00e9\n' and call(8) is None
    exported.number("failed_site").value = 1
    assert call(8) == f'in block 0, at {source}:5, an assertion failed: /* %d " \u2603'


def test_the_command_refuses_what_it_cannot_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add = EXAMPLES / "add.tile"
    Path("mine.h").write_text("int mine;")
    assert "did not write it" in run(add, "-o", "mine.c", status=2).stderr and not Path("mine.c").exists()
    assert "cannot name a function" in run(add, "--emit", "c", "--symbol", "int", status=2).stderr
    Path("k.tile").write_text("kernel p():\n    print(1)\nkernel s(x: f32):\n    require sin(x) > 0\n")
    assert "remove `print` at k.tile:2" in run("k.tile", "-k", "p", "-o", "k.c", status=1).stderr
    assert "cannot evaluate `sin`" in run("k.tile", "-k", "s", "-o", "k.c", status=1).stderr
    Path("one.json").write_text('[{"x": {"alignment": 4}}]')
    for _ in range(2):
        run(add, "--configs", "one.json", "--symbol", "my_add", "-o", "add.c")
    assert "multiples of 4 bytes" in (header := Path("add.h").read_text()) and "CUresult my_add(" in header
    assert run(add, "--configs", "one.json", "--symbol", "my_add", "--emit", "c").stdout == Path("add.c").read_text()


def exported_matmul(folder):
    run(EXAMPLES / "matmul_hopper.tile", "--target", "sm_90a", "-o", folder / "matmul.c")
    return ["-O2", "-I", folder, HERE / "call_matmul.c", folder / "matmul.c"]


def test_the_c_program_compiles(tmp_path):
    gcc(*exported_matmul(tmp_path), *STRICT, "-shared", "-fPIC", "-o", tmp_path / "program.so")
    needed = subprocess.check_output(["nm", "-uj", tmp_path / "program.so"], text=True).split()
    assert "cuLaunchKernel" in needed and all(x.startswith(("cu", "_")) or "GLIBC" in x for x in needed)


@pytest.mark.gpu
def test_a_c_program_gets_the_right_product(tmp_path):
    if driver.device(0).capability != (9, 0):
        pytest.skip(skips.NO_HOPPER)
    library = next(
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcuda.so" in line
    )
    gcc(*exported_matmul(tmp_path), library, "-pthread", "-o", tmp_path / "program")
    done = subprocess.run([tmp_path / "program"], capture_output=True, text=True, timeout=120)
    assert done.stdout == "0 wrong of 156000\naxis 1 of `b` must be 200, and is 192\n", done
