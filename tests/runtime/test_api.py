import numpy as np
import pytest
from kernel_texts import kernel_of, kernels

import tilewright as tw

ROWS = "blocked([1, 4], [4, 8], [4, 1], [1, 0])"
FILL = "kernel k() -> (y: i32[1]):\n    launch grid=1\n    store(y[0], VALUE)\n"


def test_every_error_derives_from_one():
    assert all(issubclass(kind, tw.Error) for kind in (tw.CompileError, tw.LaunchError, tw.SimulationError))


def test_errors_that_need_no_instance_come_at_once():
    with pytest.raises(tw.CompileError) as caught:
        tw.compile(FILL)
    assert [(found.code, found.line, found.column) for found in caught.value.diagnostics] == [("E0101", 3, 17)]


def test_a_missing_kernel_or_target_gets_a_suggestion():
    with pytest.raises(AttributeError, match="did you mean `scale`"):
        kernels().scal  # noqa: B018
    with pytest.raises(tw.Error, match="did you mean `sm_90a`"):
        kernels(target="sm_90")


def test_imports_are_found_beside_the_file(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "inner.tile").write_text("const BASE = 40\n")
    (tmp_path / "parts" / "sizes.tile").write_text("from inner import BASE\nconst VALUE = BASE + 2\n")
    (tmp_path / "main.tile").write_text("from parts.sizes import VALUE\n" + FILL)
    assert tw.load(tmp_path / "main.tile").k().tolist() == [42]


def test_a_build_has_every_stage():
    build = kernel_of("softmax", target="sm_80").build(T="bf16", BLOCK=4096)
    assert "softmax" in build.ir and "gpu.module" in build.mlir and "softmax" in build.llvm
    assert ".target sm_80" in build.ptx and build.cubin.startswith(b"\x7fELF") and build.registers > 0


def test_a_build_from_arguments_knows_their_strides():
    add, x = kernel_of("add"), np.zeros(64, np.float32)
    assert add.build(x, x) is add.build()
    assert add.build(x[::2], x[:32]).specialization["x"].unit is None
    assert kernels().blocks.build(np.zeros(1, np.int32)).ir


def test_strict_refuses_an_inserted_conversion():
    with pytest.raises(tw.CompileError, match="E0303"):
        kernel_of("transpose", strict=True).build()


def test_bases_are_lists():
    assert tw.layout(ROWS).bases([16, 32]) == {
        "register": [[0, 1], [0, 2]],
        "lane": [[0, 4], [0, 8], [0, 16], [1, 0], [2, 0]],
        "warp": [[4, 0], [8, 0]],
    }
    assert tw.layout("swizzled(1, 1, 2, [1, 0])").bases((2, 2)) == {"offset": [[0, 1], [1, 1]]}


def test_bank_conflicts():
    columns = tw.layout("blocked([1, 1], [32, 1], [1, 4], [0, 1])")
    assert tw.bank_conflicts(columns, tw.layout("swizzled(1, 1, 1, [1, 0])"), [32, 4 * 32], element_bits=32) == 31
    assert tw.bank_conflicts(tw.layout(ROWS), tw.layout("swizzled(4, 1, 8, [1, 0])"), [16, 32], element_bits=32) == 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: tw.layout("3"),
        lambda: tw.layout("blocked("),
        lambda: tw.layout(ROWS).bases([16]),
        lambda: tw.layout(ROWS).bases([16, 17]),
        lambda: tw.layout(ROWS).bases([0, -1]),
        lambda: tw.bank_conflicts(ROWS, ROWS, [16, 32], 32),
        lambda: tw.bank_conflicts(ROWS, "swizzled(4, 1, 8, [1, 0])", [16, 32], 3),
    ],
)
def test_a_mistake_with_layouts_is_a_compile_error(mistake):
    with pytest.raises(tw.CompileError):
        mistake()


@pytest.mark.parametrize("given", [ROWS, tw.layout(ROWS)])
def test_a_layout_can_be_a_parameter(given):
    text = "kernel k[L: layout]() -> (y: f32[16, 32]):\n    store(y[:, :], zeros(f32[16, 32], layout=L))"
    assert not tw.compile(text).k.simulate(L=given).any()
