"""sm_75, which has no asynchronous copies and few MMAs. A newer GPU runs its code from the PTX."""

from functools import partial

import numpy as np
import pytest
from backends import build_of, emulated, on_gpu, plan_of, simulated_both_ways
from cases import EXAMPLES, Case, all_cases
from ml_dtypes import bfloat16
from refusals import assert_refused, refusal
from sampling import in_sample

import tilewright as tw
from tilewright.lowering.pipeline import lower
from tilewright.lowering.remarks import Rewrite
from tilewright.lowering.schedule.caution import Caution
from tilewright.semantic.ir import ops

TARGET = "sm_75"
PRODUCT = """
kernel k[T: dtype, A: dtype](a: &T[32, K], b: &T[K, 16]) -> (c: A[32, 16]):
    launch grid=1
    acc = zeros(A[32, 16])
    for at in range(K - 32, -32, -32):
        acc = dot(load(a[:, at +: 32], other=1), load(b[at +: 32], other=2), acc)
    store(c, acc)
"""
FMA = """
kernel k(x: &bf16[3, 2]) -> (y: bf16[2]):
    launch grid=1
    store(y, fma(load(x[0]), load(x[1]), load(x[2])))
"""


def product(dtype, total, scale=1):
    """K is odd, so the elements are loaded one by one, and the last iteration has 19 of `other`."""

    def inputs(rng):
        a, b = rng.integers(-3, 4, (32, 77)), rng.integers(-3, 4, (77, 16))
        return {"a": (a * scale).astype(dtype), "b": (b / scale).astype(dtype)}

    def reference(a, b):
        return a.astype(float) @ b.astype(float) + 2 * 19

    return Case(f"turing-{np.dtype(dtype)}-{total}", PRODUCT, inputs, reference, {"A": total})


_TIES = np.array([[1.5, 1.5], [1 + 2**-7, 1 + 3 * 2**-7], [-(2.0**-60), 2.0**-60]], bfloat16)
OWN = [
    product(np.float16, "f32"),
    product(np.float16, "f16"),
    product(np.int8, "i32"),
    product(bfloat16, "f32", scale=2.0**100),
    Case("turing-fma-rounds-once", FMA, lambda _: {"x": _TIES}, lambda x: 1.5 + np.array([1, 5]) * 2**-7),
]
TOO_SLOW = "topk-f32-16384-16384-down-passes-w4"
"""Its row alone takes 64 KB. For this target it becomes 3 MB of PTX, which is too slow to assemble."""
CASES = OWN + [case for case in all_cases() if case.name != TOO_SLOW]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.only_if(holds=lambda case: case.name.startswith("turing") or in_sample(f"{case.name} {TARGET}", 50))
@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
@each_case
def test_assembled_simulated_and_emulated(case):
    def build():
        return build_of(plan_of(case, case.arguments(), TARGET))

    if code := refusal(case.name, TARGET):
        assert_refused(code, build)
        return
    assert build().cubin.startswith(b"\x7fELF")
    case.check(partial(simulated_both_ways, target=TARGET))
    case.check(partial(emulated, target=TARGET))


@pytest.mark.gpu
@pytest.mark.only_if(holds=lambda case: not refusal(case.name, TARGET))
@pytest.mark.filterwarnings("ignore::tilewright.CompileWarning")
@each_case
def test_on_gpu(case):
    case.check(partial(on_gpu, target=TARGET))


def example(name, **statics):
    return tw.load(EXAMPLES / f"{name}.tile", target=TARGET)[name].build(T="f16", **statics)


def steps(lowered):
    """Of the first loop: loads of tensors, runs of MMAs, barriers and stores."""
    loop, found = next(op for op in lowered.program.body.walk() if isinstance(op, ops.Loop)), []
    for op in loop.body.ops:
        if isinstance(op, ops.Load | ops.Store) and op.view.is_global == isinstance(op, ops.Load):
            found.append(op.name)
        elif isinstance(op, ops.RoleBarrier) or (isinstance(op, ops.Mma) and found[-1:] != ["mma"]):
            found.append("mma" if isinstance(op, ops.Mma) else "barrier")
    return " ".join(found)


def test_a_matmul_has_one_stage_and_gives_way_to_caution():
    build = example("matmul", BN=128)
    assert build.lowered.interface.shared_bytes == 32 << 10 and build.lowered.is_bold
    assert steps(build.lowered) == "load load barrier mma barrier store store"
    cautious = lower(build.instance.program, build.specialization, caution=Caution.FEWER_REGISTERS)
    assert Rewrite.REGISTER_PREFETCH not in [remark.applied for remark in cautious.remarks]


def test_attention_holds_keys_or_values_in_registers_and_never_both():
    assert steps(example("attention", D=64, BM=128).lowered) == "load mma barrier store load mma barrier store"
