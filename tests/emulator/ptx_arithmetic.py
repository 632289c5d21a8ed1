"""The ordinary PTX instructions that the emitter uses, and enough others for tests of `inline_ptx`."""

import operator

import numpy as np

from emulator import floats
from emulator.arithmetic import leading_zeros
from emulator.faults import require
from emulator.instructions import ptx
from emulator.values import FLOATS, PTX_TYPES, UNSIGNED, bits_of, columns, side_by_side

_PAIRS = {"f16x2": FLOATS["f16"], "bf16x2": FLOATS["bf16"]}
_U32 = UNSIGNED[4]


def _as(x, dtype, threads):
    """A register or an immediate, as that type."""
    if isinstance(x, np.ndarray):
        require(x.itemsize == dtype.itemsize, "illegal", f"a register of {x.itemsize} bytes is used as {dtype}")
        return x.view(dtype)
    return np.full(len(threads), x % (1 << 64) if dtype.kind in "biu" else x).astype(dtype)


def _in_doubles(function):
    return lambda x: floats.rounded(function(x.astype(np.float64)), x.dtype)


def _extreme(a, b, greatest):
    if a.dtype.kind in "iu":
        return np.maximum(a, b) if greatest else np.minimum(a, b)
    return np.where(np.isnan(a), b, np.where(np.isnan(b), a, floats.extreme(a, b, greatest)))


def _divide(a, b):
    if a.dtype.kind not in "iu":
        return a / b
    require(b != 0, "undefined", "division by zero")
    return (a - np.fmod(a, b)) // b


_OF_ONE_TYPE = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "fma": floats.fma,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda a, b: _extreme(a, b, greatest=False),
    "max": lambda a, b: _extreme(a, b, greatest=True),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "copysign": lambda a, b: np.copysign(b, a),
    "sqrt": np.sqrt,
    "rcp": _in_doubles(np.reciprocal),
    "rsqrt": _in_doubles(lambda x: 1 / np.sqrt(x)),
    "ex2": _in_doubles(np.exp2),
    "lg2": _in_doubles(np.log2),
    "sin": _in_doubles(np.sin),
    "cos": _in_doubles(np.cos),
    "tanh": _in_doubles(np.tanh),
    "popc": lambda x: np.bitwise_count(x).astype(_U32),
    "clz": lambda x: leading_zeros(x).astype(_U32),
    "brev": lambda x: np.packbits(np.unpackbits(x.byteswap().view(np.uint8)), bitorder="little").view(x.dtype),
}


def _apply(function, statement, threads, sources):
    require(not statement.one_of("rz", "rm", "rp", "sat", "cc", "NaN", "relu"), "unmodelled", statement.name)
    if half := _PAIRS.get(statement.parts[-1]):
        return [function(*(_as(x, _U32, threads).view(half) for x in sources)).view(_U32)]
    inputs = [_as(x, statement.types[-1], threads) for x in sources]
    if "ftz" in statement and statement.parts[-1] == "f32":
        return [floats.flushed(function(*map(floats.flushed, inputs)))]
    return [function(*inputs)]


@ptx(*_OF_ONE_TYPE)
def _of_one_type(statement, threads, *sources):
    return _apply(_OF_ONE_TYPE[statement.parts[0]], statement, threads, sources)


@ptx("fma.rm.f32", "fma.rp.f32")
def _directed_fma(statement, threads, *sources):
    return [floats.fma(*(_as(x, FLOATS["f32"], threads) for x in sources), statement.parts[1])]


@ptx("mul", "mad")
def _multiply(statement, threads, *sources):
    if not (part := statement.one_of("lo", "hi", "wide")):
        return _apply(np.multiply if len(sources) == 2 else floats.fma, statement, threads, sources)
    dtype = statement.types[-1]
    a, b = (_as(x, dtype, threads).astype(object) for x in sources[:2])
    result = UNSIGNED[dtype.itemsize * (2 if part == "wide" else 1)]
    product = ((a * b >> 8 * dtype.itemsize * (part == "hi")) % (1 << 8 * result.itemsize)).astype(result)
    return [product + _as(sources[2], result, threads) if sources[2:] else product]


@ptx("shl", "shr")
def _shift(statement, threads, x, count):
    """Counts past the width are clamped, as NumPy does too."""
    x = _as(x, statement.types[-1], threads)
    count = np.minimum(_as(count, _U32, threads), 64).astype(x.dtype)
    return [x << count if statement.parts[0] == "shl" else x >> count]


def _special_register(name, block):
    """Each SM has a clock of its own, which runs at 1 GHz and is about to wrap."""
    sm = hash(block.position) % 4
    if name == "%clock":
        block.scheduler.ticks += 10
        return (block.scheduler.nanoseconds - 200 - 50 * sm) % (1 << 32)
    return sm if name == "%smid" else block.scheduler.nanoseconds


@ptx("mov")
def _move(statement, threads, x):
    if isinstance(x, str):
        return [np.full(len(threads), _special_register(x, threads.block), statement.types[-1])]
    dtype = statement.types[-1]
    if isinstance(x, list):
        parts = [_as(part, UNSIGNED[dtype.itemsize // len(x)], threads) for part in x]
        return [side_by_side(parts).view(dtype)[:, 0]]
    if (count := len(statement.targets)) > 1:
        return columns(_as(x, dtype, threads).view(UNSIGNED[dtype.itemsize // count]).reshape(-1, count))
    return [_as(x, dtype, threads)]


@ptx(*(f"setp.{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")))
def _compare(statement, threads, a, b, also=True):
    require(not statement.one_of("or", "xor"), "unmodelled", statement.name)
    a, b = (_as(x, statement.types[-1], threads) for x in (a, b))
    return [getattr(operator, statement.parts[1])(a, b) & (a == a) & (b == b) & also]


@ptx("selp")
def _select(statement, threads, a, b, condition):
    return [np.where(condition, *(_as(x, statement.types[-1], threads) for x in (a, b)))]


@ptx("lop3")
def _logic(statement, threads, a, b, c, table):
    a, b, c = (_as(x, _U32, threads) for x in (a, b, c))
    rows = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1]
    return [np.bitwise_or.reduce([a ^ a, *rows])]


@ptx("prmt")
def _permute(statement, threads, a, b, selectors):
    require(statement.name == "prmt.b32", "unmodelled", statement.name)
    pool = side_by_side([_as(x, _U32, threads) for x in (a, b)]).view(np.int8)
    digits = _as(selectors, _U32, threads)[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(pool, digits & 7, 1)
    return [np.where(digits & 8, picked >> 7, picked).view(_U32)[:, 0]]


@ptx("bfe.u32", "bfe.s32")
def _extract_bits(statement, threads, x, start, length):
    start, length = (np.minimum(_as(n, _U32, threads) & 255, 62).astype(np.int64) for n in (start, length))
    field = _as(x, statement.types[-1], threads).astype(np.int64) >> start & (1 << length) - 1
    sign = (1 << length >> 1) * ("s32" in statement)
    return [((field ^ sign) - sign).astype(_U32)]


@ptx("cvt")
def _convert(statement, threads, *sources):
    target, source = statement.parts[-2:]
    if source[:-2] in floats.FP8:
        return [floats.FP8[source[:-2]][sources[0].view(np.uint8)].astype(np.float16).view(_U32)]
    require(source in PTX_TYPES, "unmodelled", statement.name)
    dtype = PTX_TYPES[source]
    inputs = [x.astype(UNSIGNED[dtype.itemsize]).view(dtype) for x in sources[::-1]]  # The first goes in the high half.
    if target[:-2] in floats.FP8:
        require("satfinite" in statement, "illegal", statement.name)
        return [side_by_side([floats.to_fp8(x, target[:-2]) for x in inputs]).view(np.uint16)[:, 0]]
    if target in _PAIRS:
        return [side_by_side([_converted(x, _PAIRS[target], statement) for x in inputs]).view(_U32)[:, 0]]
    if target == "tf32" and "rna" in statement:
        return [np.where(np.isnan(inputs[0]), bits_of(inputs[0]), bits_of(inputs[0]) + 0x1000 & 0xFFFFE000)]
    require(target in PTX_TYPES, "unmodelled", statement.name)
    return [_converted(inputs[0], PTX_TYPES[target], statement)]


def _converted(x, dtype, statement):
    require(not statement.one_of("sat", "satfinite", "relu", "ftz"), "unmodelled", statement.name)
    if whole := statement.one_of("rni", "rzi", "rmi", "rpi"):
        x = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}[whole](x)
    if dtype.kind in "iu":
        return x.astype(dtype) if x.dtype.kind in "iu" else floats.saturated(x, dtype)
    if mode := statement.one_of("rz", "rm", "rp"):
        require(dtype.itemsize >= 4 or x.dtype == np.float32, "unmodelled", statement.name)
        return floats.directed(x, dtype, mode)
    return floats.rounded(x, dtype)
