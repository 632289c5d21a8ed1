import numpy as np
import pytest
from running import module_of

from tilewright.lang.errors import LaunchError
from tilewright.layouts.specs import Blocked
from tilewright.semantic.checker import evaluate_constant
from tilewright.semantic.checker.signature import StaticKind, bind
from tilewright.semantic.ir.dtypes import BF16, F16, F32, I32, U8

KERNELS = module_of("""
const HALF = f16 | bf16
fn twice(x): return 2 * x

kernel rows[T: HALF = bf16, BLOCK: int = next_pow2(N), D: int = 8](
    x: &T[M, N], starts: &i32[M + 1], bias: &mut T[D] | None = None, scale: f32 = 1.0
) -> (y: T[M, N], count: i32[1] = 0):
    pass

kernel packed[GROUP: int = 32](scales: &f32[cdiv(K, GROUP)], w: &u8[K // 2], n: i64) -> (y: f32[2 * K, n]):
    pass

kernel kinds[B: bool = False, S: f32 = 1, L: layout = None, F: fn = exp, T: float = f32]():
    pass
""").kernels
ROWS = {"x": (F16, (3, 100)), "starts": (I32, (4,))}


def test_a_signature_lists_what_a_caller_needs():
    signature = KERNELS["rows"].signature
    assert [(x.name, x.kind, x.dtypes) for x in signature.statics[:2]] == [
        ("T", StaticKind.DTYPE, (F16, BF16)),
        ("BLOCK", StaticKind.INT, ()),
    ]
    assert [(x.name, x.is_tensor, x.mutable, x.optional, x.rank, x.default) for x in signature.arguments[1:]] == [
        ("starts", True, False, False, 1, None),
        ("bias", True, True, True, 1, "None"),
        ("scale", False, False, False, 0, "1.0"),
    ]
    assert signature.dimensions == ("M", "N")
    assert str(signature).endswith("scale: f32 = 1.0) -> (y: T[M, N], count: i32[1] = 0)")


def test_parameters_come_from_names_then_arguments_then_defaults():
    binding = bind(KERNELS["rows"], {}, ROWS)
    assert (binding.statics, binding.absent) == ({"T": F16, "BLOCK": 128, "D": 8}, {"bias"})
    assert binding.dimensions == {"M": 3, "N": 100}
    binding = bind(KERNELS["rows"], {"BLOCK": "2 * 128"}, ROWS | {"bias": (F16, (5,))})
    assert (binding.statics, binding.absent) == ({"T": F16, "BLOCK": 256, "D": 5}, set())


def test_a_dimension_is_found_from_the_expressions_that_it_stands_in():
    tensors = {"scales": (F32, (4,)), "w": (U8, (50,))}
    assert bind(KERNELS["packed"], {}, tensors).dimensions == {"K": 100}
    assert bind(KERNELS["packed"], {}, tensors, {"K": 101}).dimensions == {"K": 101}
    assert bind(KERNELS["packed"], {}, {"scales": (F32, (4,))}, {"K": 64}).statics == {"GROUP": 16}
    assert bind(KERNELS["rows"], {"BLOCK": 8}, {"starts": (I32, (1,))}).dimensions == {"M": 0}


def test_samples_fill_in_only_what_is_needed():
    binding = bind(KERNELS["rows"], {}, {}, sample=True)
    assert (binding.sampled, binding.dimensions, binding.statics["BLOCK"]) == (("N",), {"N": 1024}, 1024)


def test_each_kind_takes_values_and_text():
    layout = "blocked([1], [32], [4], [0])"
    as_text = bind(KERNELS["kinds"], {"B": "True", "S": "0.1", "L": layout, "F": "twice", "T": "bf16"}, {})
    values = {"B": np.True_, "S": np.float32(0.1), "L": Blocked((1,), (32,), (4,), (0,)), "F": "twice", "T": BF16}
    assert as_text.key == bind(KERNELS["kinds"], values, {}).key != bind(KERNELS["kinds"], {}, {}).key
    assert as_text.texts == {"B": "True", "S": str(float(np.float32(0.1))), "L": layout, "F": "twice", "T": "bf16"}
    assert evaluate_constant(layout) == values["L"]


def test_the_key_leaves_out_dimensions():
    other = {"x": (F16, (7, 90)), "starts": (I32, (8,))}
    assert bind(KERNELS["rows"], {}, ROWS).key == bind(KERNELS["rows"], {}, other).key


@pytest.mark.parametrize(
    ("kernel", "statics", "tensors", "message"),
    [
        ("rows", {}, {"x": (F32, (3, 4))}, "`T` must be `HALF`, and is `f32` (from `x`)"),
        ("rows", {"T": "bf16"}, ROWS, "`x` must be `bf16`, and is `f16`: `T` is bf16, as given"),
        ("rows", {}, ROWS | {"starts": (F32, (4,))}, "`starts` must be `i32`, and is `f32`"),
        ("rows", {}, ROWS | {"starts": (I32, (3,))}, "[3], but axis 0 must be 4: `M` is 3, from axis 0 of `x`"),
        (
            "rows",
            {},
            ROWS | {"y": (F16, (3, 99))},
            "`y` is `T[M, N]` and has the shape [3, 99], but axis 1 must be 100",
        ),
        ("rows", {}, {"x": (F16, (3,))}, "`x` must be `&T[M, N]`, with 2 dimensions, and has the shape [3]"),
        ("rows", {}, {"x": None}, "`x` is not optional"),
        ("rows", {"BLOCK": 8}, {"starts": (I32, (0,))}, "`M` cannot be found from `M + 1` = 0"),
        ("rows", {}, {}, "needs a value for `BLOCK`: its default, `next_pow2(N)`, depends on `N`"),
        ("rows", {"BLOK": 8}, ROWS, "no compile-time parameter `BLOK`; did you mean `BLOCK`?"),
        ("rows", {"BLOCK": 8.5}, ROWS, "`BLOCK` must be `int`, and is `8.5`"),
        ("rows", {"BLOCK": True}, ROWS, "`BLOCK` must be `int`, and is `True`"),
        ("kinds", {"F": "twise"}, {}, "unknown name `twise`; did you mean `twice`?"),
        ("kinds", {"T": "i32"}, {}, "`T` must be `float`, and is `i32`"),
        ("kinds", {"L": "blocked("}, {}, "`L` cannot be `blocked(`"),
    ],
)
def test_a_misfit_names_the_argument_and_the_values(kernel, statics, tensors, message):
    with pytest.raises(LaunchError) as caught:
        bind(KERNELS[kernel], statics, tensors)
    assert message in str(caught.value)
