"""The vendor's own compiler takes the emitted code. A script stands in for its last stage, and returns its input."""

import os
import re
import sys

import pytest
from ascend import plain_kernels, upstream
from cases import all_cases, example

import tilewright as tw
from tilewright.lowering.backends.ascend import compiler

pytest.importorskip("ascendnpuir")

EXAMPLES = {
    "add": {},
    "softmax": {"BLOCK": 4096, "T": "bf16"},
    "transpose": {},
    "matmul": {},
    "linear": {},
    "attention": {"BM": 64, "BN": 64, "CAUSAL": True},
}
STEERED = [case for case in all_cases() if re.search("mla_decode|sparse_attention|narrowed-depths", case.name)]
"""Each loads the index or the bound of a `dot`."""


def build_of(name, source=None, **statics):
    return tw.compile(source or example(name), target=upstream.TARGET)[name].build(**statics)


@pytest.fixture(autouse=True)
def without_cann(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("BISHENG_INSTALL_PATH", raising=False)


@pytest.fixture
def hivmc(tmp_path):
    copies = "import shutil, sys\nif '-o' in sys.argv: shutil.copy(sys.argv[1], sys.argv[-1])"
    (tmp_path / "hivmc").write_text(f"#!{sys.executable} -S\n{copies}\n")
    os.chmod(tmp_path / "hivmc", 0o755)


_MISCOMPILED = {
    "a load that leaves out the blocked layout": r"to_cbuf",
    "a read of a buffer that nothing writes": r"memref\.alloc\(|memref\.load.*<cbuf>",
    "an offset inside a block": r"(?m)memref\.subview \S+\[\w+(?!(, 0)*\]).*<(cc|cbuf)>>$",
    "a product stored with a stride": r"memref\.cast \S+ : memref<\S+, strided<\[\?, \?\].*<gm>> to .*\n.*@fixpipe",
    "a product that has left the cube unit twice": r"@fixpipe\w+2d_to_2d",
    "a truncation that saturates": r"@fixpipe\w+int32_t_to_int8_t",
}


def assert_products_are_whole(text):
    products = re.findall(r"call @mma_tile\w+\((?:%\S+, ){3}(\S+), (\S+), (\S+),", text)
    assert products and all(re.fullmatch(r"%c[1-9]\d*", size) for sizes in products for size in sizes), products
    assert not [fault for fault, pattern in _MISCOMPILED.items() if re.search(pattern, text)]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_passes_the_whole_open_pipeline(name):
    with pytest.raises(compiler.MissingLastStage, match="`hivmc`, is not installed"):
        build_of(name, **EXAMPLES[name]).compile()


@pytest.mark.parametrize("name", ["matmul", "linear", "attention"])
def test_an_example_multiplies_whole_tiles(name, hivmc):
    assert_products_are_whole(build_of(name, **EXAMPLES[name]).npubin.decode())


@pytest.mark.parametrize("case", plain_kernels.PRODUCTS, ids=lambda case: case.name)
def test_a_product_is_whole_and_written(case, hivmc):
    """A product that overwrites only in the first iteration needs the zeros put back, by a select."""
    text = upstream.build_of(case, case.arguments()).npubin.decode()
    assert_products_are_whole(text)
    overwrites = re.findall(r"call @mma_tile\w+\(%\S+, %\S+, (\S+),", text)
    is_irregular = re.search("twice|skipping|leaving|nested|batch", case.name)
    assert set(overwrites) == {"%true"} if is_irregular else re.search(r"arith.select .*memref<|@vsel_", text)


@pytest.mark.parametrize("case", [*plain_kernels.AROUND_PRODUCTS, *STEERED], ids=lambda case: case.name)
def test_what_surrounds_a_product_leaves_it_whole(case, hivmc):
    assert_products_are_whole(upstream.build_of(case, case.arguments()).npubin.decode())


def test_a_window_that_starts_outside_is_not_split_over_two_cores(hivmc):
    def is_split(start):
        line = f"store(c, exp(dot(load(a[{start} +: 32, :]), load(a[0 +: 32, :]))))"
        source = f"kernel k(a: &f16[M, 32]) -> (c: f32[32, 32]):\n    {line}\n"
        return b"to_be_bubbled_slice" in build_of("k", source).npubin

    assert is_split(3) and not is_split(-3)


def test_a_slice_of_a_mask_keeps_its_offset(hivmc):
    source = "kernel k(x: &f32[64]) -> (y: bool[32]):\n    m = load(x) > 0\n    store(y, m[0:32] & m[3:35])\n"
    assert not re.search(rb"xi1, strided<\[1\], offset: [1-9]", build_of("k", source).npubin)


def test_a_loop_that_must_run_needs_only_the_cube_unit(hivmc):
    source = example("matmul").replace("    acc = zeros", "    require K > 0\n    acc = zeros")
    assert b"AIV" in build_of("matmul").npubin and b"AIV" not in build_of("matmul", source).npubin


def test_tiles_that_do_not_fit_and_bad_options_are_diagnostics():
    with pytest.raises(tw.CompileError, match=r"need [\d,]+ bytes of the NPU's unified buffer, which has 196,608"):
        build_of("add", BLOCK=65536).compile()
    with pytest.raises(tw.CompileError, match="Unknown command line argument '--nonsense'"):
        build_of("add").compile("--nonsense")


def test_the_users_chip_overrides_the_default(hivmc):
    def cores(*options):
        return re.search(rb'"AI_CORE_COUNT", (\d+)', build_of("add").compile(*options).code)[1]

    assert (cores(), cores("--target=Ascend910B4")) == (b"24", b"20")
