"""What the builds for AMD's chips take: registers, LDS and instructions."""

import re

import numpy as np
import pytest
from cases import EXAMPLES
from click.testing import CliRunner
from refusals import refusal
from sampling import THOROUGH

import tilewright as tw
from tilewright.targets import TARGETS, amd
from tilewright.tools.cli import tile

CHIPS = [chip.name for chip in amd.CHIPS]
PLAIN = {
    f"{path.stem}.{name}": path
    for path in sorted(EXAMPLES.rglob("*.tile"))
    if not refusal(path.name, "gfx942")
    for name in re.findall(r"(?m)^kernel (\w+)", path.read_text())
    if name != "transpose_explicit"
}
ALWAYS = {("softmax.softmax", "gfx950"), ("attention.attention", "gfx942"), ("matmul.matmul", "gfx1100")}


@pytest.mark.only_if(holds=lambda name, chip: THOROUGH or (name, chip) in ALWAYS)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_example_does_not_spill(name, chip):
    build = tw.load(PLAIN[name], target=chip)[name.partition(".")[2]].build()
    assert (build.spilled_bytes, build.binary.warnings) == (0, ())


def test_a_matmul_moves_whole_vectors_and_prefetches():
    """Its right operand is not contiguous along K, so threads transpose it as they store it."""
    build = tw.load(EXAMPLES / "matmul.tile", target="gfx942").matmul.build()
    loop = next(x for x in re.split(r"(?m)^\.LBB\w+:", build.asm) if "v_mfma" in x)
    counts = [
        len(re.findall(x, loop)) for x in ("v_mfma", "buffer_load_dwordx4", "ds_read_b128", "ds_read", "s_barrier")
    ]
    assert counts == [64, 6, 16, 16, 2] and loop.rindex("buffer_load") < loop.rindex("v_mfma")
    assert (build.shared_bytes, build.occupancy) == (48 << 10, 2) and build.registers <= 160


def test_a_kernel_that_would_spill_gets_more_warps_and_says_so():
    source = "kernel k(x: &f32[N]) -> (y: f32[N]):\n    launch grid=1, warps=1\n    t = load(x[0 +: 8192]{})\n"
    source += "    store(y[0 +: 8192], t - sum(t, axis=0))\n"
    build = tw.compile(source.format(""), target="gfx1201").k.build()
    assert (build.spilled_bytes, build.binary.interface.threads) == (0, 64)
    assert "has 2 times the warps" in build.lowered.remarks[0].text
    fixed = tw.compile(source.format(", layout=blocked([4], [32], [1], [0])"), target="gfx1201").k.build()
    with pytest.warns(tw.CompileWarning, match="W0501"):
        assert fixed.spilled_bytes > 0 and fixed.binary.interface.threads == 32


@pytest.mark.parametrize("target", ["gfx950", "gfx1100", "sm_75"])
def test_a_body_sees_the_numbers_of_its_target(target):
    source = "kernel k() -> (y: i64[2]):\n    store(y[0], warp_size())\n    store(y[1], shared_limit())\n"
    wanted = TARGETS[target].lanes, TARGETS[target].shared_bytes
    np.testing.assert_array_equal(tw.compile(source, target=target).k.simulate(), wanted)
    with pytest.raises(tw.CompileError, match="known only in a kernel's body"):
        tw.compile(f"const LANES = warp_size()\n{source}", target=target)


@pytest.mark.parametrize(
    ("layout", "width", "target", "advice"),
    [
        ("mfma_layout(3, [2, 2], [16, 16])", 16, "gfx942", "one `k_width` that leaves"),
        ("wmma_layout(1, [2, 2])", 16, "gfx1201", r"takes `wmma_layout\(2"),
        ("mfma_layout(3, [2, 2], [16, 16])", 8, "sm_90a", "it suits `--target gfx942`"),
    ],
)
def test_a_layout_that_mma_cannot_take_gets_advice(layout, width, target, advice):
    a, b = (f"load(x, layout=dot_operand({layout}, {index}, {width}))" for index in (0, 1))
    source = f"kernel k(x: &f16[32, 32]) -> (y: f32[32, 32]):\n    store(y, mma({a}, {b}, layout={layout}))\n"
    with pytest.raises(tw.CompileError, match=advice):
        tw.compile(source, target=target).k.build()


def test_build_reports_what_it_takes_and_writes_no_text_as_a_bundle(tmp_path):
    command = ["build", str(EXAMPLES / "add.tile"), "--target", "gfx1100", "-o"]
    done = CliRunner().invoke(tile, [*command, str(tmp_path / "add.hsaco")])
    assert re.search(r"\d+ VGPRs, 0 bytes spilled, 0 bytes of LDS, occupancy 16", done.stderr)
    assert (tmp_path / "add.hsaco").read_bytes().startswith(b"\x7fELF")
    assert "needs --configs" in CliRunner().invoke(tile, [*command, str(tmp_path / "add.twb")]).stderr
