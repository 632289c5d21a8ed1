"""AMD's math functions, compiled for the host, with instructions that are as wrong as the ISA guides allow."""

import ctypes
import math
import re
from functools import cache

import numpy as np
import pytest
from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from tilewright.lowering.backends.amd.functions import approximate
from tilewright.lowering.backends.common.scalars import type_of
from tilewright.semantic.ir.dtypes import F32, F64
from tilewright.semantic.ir.formulas import Formula

pytest.importorskip("llvmlite")
ll = pytest.importorskip("llvmlite.binding")

WIDER = {F32: np.float64, F64: np.longdouble}
BINARY = (Formula.DIV_BROADCAST, Formula.POW, Formula.FMOD)


def erf(x):
    """A series of positive terms, which does not cancel. Past 3, the error of the host's `erfc` is too small to see."""
    near = np.clip(x, -3, 3)
    total = np.ones_like(x)
    for n in range(60, 0, -1):
        total = 1 + total * 2 * near * near / (2 * n + 1)
    far = 1 - np.vectorize(math.erfc)(np.abs(x).astype(np.float64)).astype(x.dtype)
    half_root_pi = np.sqrt(np.arctan(x.dtype.type(1)))
    return np.where(np.abs(x) > 3, np.copysign(far, x), total * np.exp(-x * x) / half_root_pi * x)


REFERENCES = {
    **{Formula[name.upper()]: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "fmod")},
    **{Formula[name.upper()]: getattr(np, name) for name in ("sin", "cos", "tanh")},
    Formula.DIV_BROADCAST: np.divide,
    Formula.RSQRT: lambda x: 1 / np.sqrt(x),
    Formula.TANH_APPROX: np.tanh,
    Formula.ERF: erf,
    Formula.POW: np.power,
}
CASES = [
    (formula, dtype)
    for formula in REFERENCES
    for dtype in (F32, F64)
    if (formula, dtype) not in ((Formula.EXP, F32), (Formula.DIV_BROADCAST, F64))
]

INEXACT = {
    "exp2": "%exact = call double @llvm.exp2.f64(double %x)",
    "log": "%exact = call double @llvm.log2.f64(double %x)",
    "rcp": "%exact = fdiv double 1.0, %x",
    "rsq": "%root = call double @llvm.sqrt.f64(double %x)\n%exact = fdiv double 1.0, %root",
}
FLUSH = """
define internal float @flush(float %x) {
  %denormal = call i1 @llvm.is.fpclass.f32(float %x, i32 144)
  %zero = call float @llvm.copysign.f32(float 0.0, float %x)
  %found = select i1 %denormal, float %zero, float %x
  ret float %found
}"""


def inexact_model(name, outwards):
    """Gives the float on one side of the exact value, which is up to 1 ulp from it."""
    return f"""
define internal float @model.{name}.f32(float %given) {{
  %flushed = call float @flush(float %given)
  %x = fpext float %flushed to double
  {INEXACT[name]}
  %bits = bitcast double %exact to i64
  %moved = add i64 %bits, {(2**29 - 1) * outwards}
  %cut = and i64 %moved, {-(2**29)}
  %wide = bitcast i64 %cut to double
  %narrow = fptrunc double %wide to float
  %found = call float @flush(float %narrow)
  ret float %found
}}"""


def frexp_model(kind, suffix):
    both = f"%both = call {{{kind}, i32}} @llvm.frexp.{suffix}.i32({kind} %x)"
    return f"""
define internal {kind} @model.frexp.mant.{suffix}({kind} %x) {{
  {both}
  %found = extractvalue {{{kind}, i32}} %both, 0
  ret {kind} %found
}}
define internal i32 @model.frexp.exp.i32.{suffix}({kind} %x) {{
  {both}
  %power = extractvalue {{{kind}, i32}} %both, 1
  %special = call i1 @llvm.is.fpclass.{suffix}({kind} %x, i32 519)
  %found = select i1 %special, i32 0, i32 %power
  ret i32 %found
}}"""


def loop(kind):
    return f"""
define void @run(ptr %xs, ptr %ys, ptr %out, i64 %count) {{
entry:
  br label %body
body:
  %i = phi i64 [0, %entry], [%next, %body]
  %x.at = getelementptr {kind}, ptr %xs, i64 %i
  %y.at = getelementptr {kind}, ptr %ys, i64 %i
  %out.at = getelementptr {kind}, ptr %out, i64 %i
  %x = load {kind}, ptr %x.at
  %y = load {kind}, ptr %y.at
  %found = call {kind} @function({kind} %x, {kind} %y)
  store {kind} %found, ptr %out.at
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %body, label %done
done:
  ret void
}}"""


@cache
def llvm_text(formula, dtype):
    """LLVM IR with a `@function` of two operands. A unary formula ignores the second."""
    with ir.Context(), ir.Location.unknown():
        module, kind = ir.Module.create(), type_of(dtype)
        with ir.InsertionPoint(module.body):
            function = llvm.LLVMFuncOp(
                "function", ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{kind} ({kind}, {kind})>"))
            )
        with ir.InsertionPoint(block := function.body.blocks.append(kind, kind)):
            llvm.ReturnOp(arg=approximate(formula, list(block.arguments)[: 1 + (formula in BINARY)], dtype))
        passes = "convert-scf-to-cf,convert-arith-to-llvm,convert-cf-to-llvm,reconcile-unrealized-casts"
        PassManager.parse(f"builtin.module({passes})").run(module.operation)
        return str(llvm.translate_module_to_llvmir(module.operation))


@cache
def engines(formula, dtype):
    """A build for each combination of the directions in which the function's instructions may err."""
    ll.initialize_native_target()
    ll.initialize_native_asmprinter()
    text = re.sub(r"declare .*@llvm\.amdgcn.*", "", llvm_text(formula, dtype)).replace("@llvm.amdgcn.", "@model.")
    used = [name for name in INEXACT if f"@model.{name}." in text]
    text += FLUSH + frexp_model("float", "f32") + frexp_model("double", "f64")
    text += loop("float" if dtype is F32 else "double")
    found = []
    for directions in np.ndindex((2,) * len(used)):
        module = ll.parse_assembly(text + "".join(map(inexact_model, used, directions)))
        found.append(ll.create_mcjit_compiler(module, ll.Target.from_default_triple().create_target_machine(opt=1)))
        found[-1].finalize_object()
    return found


def results(formula, dtype, inputs):
    for engine in engines(formula, dtype):
        out = np.empty_like(inputs[0])
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(engine.get_function_address("run"))
        run(inputs[0].ctypes.data, inputs[-1].ctypes.data, out.ctypes.data, out.size)
        yield out


@np.errstate(all="ignore")
def errors(formula, dtype, inputs):
    """Each input's worst error in ulp. It is infinite for a wrong sign, a wrong NaN or an inexact zero or infinity."""
    info = np.finfo(dtype.numpy)
    exact = REFERENCES[formula](*(x.astype(WIDER[dtype]) for x in inputs))
    if (formula, dtype) == (Formula.EXP2, F32):
        exact[exact < info.smallest_normal] = 0
    overflow = np.ldexp(WIDER[dtype](1), info.maxexp)
    clipped, worst = np.clip(exact, -overflow, overflow), np.zeros(exact.shape)
    size = np.clip(np.abs(exact), info.smallest_normal, info.max)
    ulp = np.ldexp(WIDER[dtype](1), np.frexp(size)[1] - 1 - info.nmant)
    for found in results(formula, dtype, inputs):
        error = np.abs(np.clip(found.astype(exact.dtype), -overflow, overflow) - clipped) / ulp
        is_wrong = (np.signbit(found) != np.signbit(exact)) | ((exact == 0) | np.isinf(exact)) & (found != exact)
        error = np.where(is_wrong | np.isnan(found), np.inf, error)
        worst = np.maximum(worst, np.where(np.isnan(exact), np.where(np.isnan(found), 0, np.inf), error))
    return worst


@np.errstate(all="ignore")
def special_values(dtype):
    info = np.finfo(dtype.numpy)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 0.8, 1, 1.5, 2, 3, 4, 6, 2**20, info.max, np.inf]
    sizes += [2.0**info.nmant, 2.0 ** (info.nmant + 1), info.maxexp, info.minexp, np.log(info.max), np.nan]
    sizes += [16367173 * 2.0**72 if dtype is F32 else 6381956970095103 * 2.0**797]  # nearest to a multiple of π/2
    exact = np.array(sizes, dtype.numpy)
    near = np.concatenate([exact, np.nextafter(exact, -np.inf), np.nextafter(exact, np.inf)])
    return np.concatenate([near, -near])


@np.errstate(all="ignore")
def sample(formula, dtype, random, count):
    info = np.finfo(dtype.numpy)

    def mixed():
        signs = random.choice([-1, 1], count)
        kinds = [
            np.frombuffer(random.bytes(count * dtype.bytes), dtype.numpy) * dtype.numpy.type(1),
            random.uniform(-2, 2, count),
            random.uniform(-7, 7, count),
            random.uniform(-1.2, 1.2, count) * info.maxexp,
            signs * np.exp2(random.uniform(-30, 30, count)),
            1 + signs * np.exp2(random.uniform(-info.nmant, 0, count)),
            np.rint(np.exp2(random.uniform(0, 22, count))) * (np.pi / 2),
            signs * np.exp2(random.uniform(-info.nmant, 2, count)) * info.smallest_normal,
        ]
        return np.concatenate([x.astype(dtype.numpy) for x in kinds])

    x, special = mixed(), special_values(dtype)
    if formula not in BINARY:
        return [np.concatenate([x, special])]
    pairs = [(x, random.permutation(mixed())), [each.ravel() for each in np.meshgrid(special, special)]]
    if formula is Formula.POW:  # These spread the results over the whole range, whose ends magnify the errors most.
        y = (random.uniform(-1.2, 1.05, x.size) * info.maxexp / np.log2(np.abs(x))).astype(dtype.numpy)
        pairs += [(np.abs(x), y), (x, np.rint(y))]
    return [np.concatenate(operands) for operands in zip(*pairs)]


def bound(formula, dtype):
    if formula is Formula.FMOD:
        return 0
    return {Formula.POW: 4, Formula.TANH_APPROX: 2**12}.get(formula, 2) if dtype is F32 else 2


@pytest.mark.only_if(holds=lambda formula, dtype: np.finfo(WIDER[dtype]).nmant > np.finfo(dtype.numpy).nmant)
@pytest.mark.parametrize(("formula", "dtype"), CASES, ids=lambda each: each.name.lower())
def test_a_function_is_within_its_bound(formula, dtype):
    inputs = sample(formula, dtype, np.random.default_rng(0), 4000)
    found = errors(formula, dtype, inputs)
    assert found.max() <= bound(formula, dtype), [x[found.argmax()] for x in inputs]


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(
    ("formula", "operands", "expected"),
    [
        (Formula.COS, [0], 1),
        (Formula.EXP2, [-3], 0.125),
        (Formula.LOG2, [1024], 10),
        (Formula.TANH, [np.inf], 1),
        (Formula.TANH_APPROX, [-np.inf], -1),
        (Formula.ERF, [np.inf], 1),
        (Formula.EXPM1, [-np.inf], -1),
        (Formula.POW, [np.nan, 0], 1),
        (Formula.POW, [-1, np.inf], 1),
        (Formula.POW, [-2, 5], -32),
        (Formula.POW, [3, 2], 9),
    ],
)
def test_a_familiar_value_is_exact(formula, operands, expected, dtype):
    for found in results(formula, dtype, [np.array([x], dtype.numpy) for x in operands]):
        assert found[0] == expected
