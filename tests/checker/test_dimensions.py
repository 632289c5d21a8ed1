"""Source kernels, bundles and traced calls find the same dimensions."""

from types import SimpleNamespace

import pytest

import tilewright as tw
from tilewright.runtime.aot.bundles.sizes import dimensions_of
from tilewright.runtime.calls.result_shapes import ResultShapes
from tilewright.semantic.checker.signature import bind
from tilewright.semantic.ir.dtypes import F32
from tilewright.targets import DEFAULT_TARGET


@pytest.mark.parametrize(
    ("extents", "shape", "wanted"),
    [
        ("M + 1", (1,), 0),
        ("9 - M", (2,), 7),
        ("2 * M + 1", (7,), 3),
        ("M * 4", (0,), 0),
        ("M << 2", (20,), 5),
        ("M >> 1", (3,), 6),
        ("cdiv(M, 4)", (3,), 12),
        ("cdiv(M, 4), 2 * M", (3, 18), 9),
        ("M + N, N - 1", (10, 3), 6),
        ("M % 4, M + 2", (1, 7), 5),
    ],
)
def test_every_way_of_calling_finds_the_same_size(extents, shape, wanted):
    kernel = tw.compile(f"kernel k(x: &f32[{extents}]) -> (y: f32[M] = 0):\n    launch grid=1\n").k
    tensors = {"x": (F32, shape)}
    binding = bind(kernel.definition, {}, tensors)
    call = SimpleNamespace(dimensions={}, scalars={}, tensors={"x": SimpleNamespace(shape=shape)})
    assert binding.dimensions["M"] == wanted
    assert dimensions_of(kernel.instance(binding, DEFAULT_TARGET).program, call) == binding.dimensions
    assert ResultShapes(kernel.definition, {}, tensors, {}, {}).results() == [(F32, [wanted])]
