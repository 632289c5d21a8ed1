"""Steps of a random kernel that multiply matrices, on whole numbers that add up exactly in any order."""

from dataclasses import replace

from fuzz import exact, memory_steps, spellings
from fuzz.draft import FLOATS, FREE, NUMBERS, Term, options
from fuzz.operands import below, tile

_FP8 = ["f8e4m3", "f8e5m2"]
_ON_TENSOR_CORES = ["f16", "f16", "bf16", "bf16", "f32", "i8", "u8", *_FP8]


def _operand(d, dtype, shape):
    small = dtype in exact.FLOATS
    if len(shape) == 2 and d.chance(0.3):
        x = tile(d, dtype, shape[::-1], small)
        return x.moved(f"{x}.T", shape)
    return tile(d, dtype, shape, small)


def _accumulator(d, inputs, shape, halves):
    """The dtype of the accumulator, and perhaps a tile to start from."""
    dtype = "f64" if inputs == "f64" else "f32" if inputs in exact.FLOATS else "i32"
    if d.chance(0.4):
        return dtype, None
    dtype = "f16" if halves and inputs in ("f16", *_FP8) and d.chance(0.25) else dtype
    return dtype, tile(d, dtype, shape, dtype in FLOATS).detached()


def _other_dtype(d, dtype):
    return d.pick(_FP8 if dtype in _FP8 else ["i8", "u8"] if dtype in ("i8", "u8") else [dtype])


def dot(d):
    dtype = d.pick([*_ON_TENSOR_CORES, *_ON_TENSOR_CORES, *(x for x in NUMBERS if x not in ("i64", "u32", "u64"))])
    extents = (
        [16, 16, 32, 32, 64]
        if dtype in _ON_TENSOR_CORES and dtype != "f32" and d.chance(0.6)
        else [1, 2, 3, 4, 8, 8, 12, 16]
    )
    while True:
        batch, (m, n, k) = d.pick([(), (), (), (), (2,), (3,)]), (d.pick(extents) for _ in range(3))
        if all(d.fits((*batch, *shape)) for shape in ((m, k), (k, n), (m, n))):
            break
    previous = d.recall(
        lambda x: len(x.shape) == 2 and max(x.shape) <= 32 and d.fits((x.shape[0], n)) and d.fits((x.shape[1], n))
    )
    if previous and d.chance(0.5):
        batch, (m, k) = (), previous.shape
    a, b = _operand(d, dtype, (*batch, m, k)), _operand(d, dtype, (*batch, k, n))
    (total, acc), layout = _accumulator(d, dtype, (*batch, m, n), halves=True), d.layout((*batch, m, n), 0.2)
    precision = d.pick(['"tf32"', '"tf32x3"']) if dtype == "f32" and d.chance(0.5) else None
    text = f"dot({a}, {b}{options(acc=acc, precision=precision, layout=layout)})"
    d.define(Term(text, total, (*batch, m, n), object() if layout else FREE))


def _amd_mma(d):
    dtypes = sorted(d.chip.mma_dtypes)
    dtype, (m, n) = d.pick(dtypes), d.pick([(16, 16), (16, 48), (32, 16), (32, 32), *[(64, 32)] * (d.warps > 1)])
    k = 256 // exact.width(dtype) * d.pick([1, 2, 3, 4] if m * n <= 512 else [1, 2])
    other = second if (second := _other_dtype(d, dtype)) in dtypes else dtype
    a, b = _operand(d, dtype, (m, k)).detached(), _operand(d, other, (k, n)).detached()
    total, acc = _accumulator(d, dtype, (m, n), halves=True)
    if d.chance(0.6):
        sizes = (16,) if dtype == "f64" or (m | n) % 32 else (16, 32)
        parent = spellings.accumulator(d.random, d.warps, d.chip, sizes, max(32, exact.width(dtype)))
        width = d.pick(spellings.powers_below(min(32, spellings.linear_part(k) // 2)))
        a, b = (
            replace(x, text=f"convert_layout({x}, dot_operand({parent}, {i}, {width}))") for i, x in enumerate((a, b))
        )
    d.define(Term(f"mma({a}, {b}{options(acc=acc)})", total, (m, n), object()))


def mma(d):
    if d.chip.is_amd:
        return _amd_mma(d)
    dtype = d.pick([*_ON_TENSOR_CORES, "f64"])
    m, n = d.pick([(16, 8), (16, 24), (32, 16), (48, 8), *[(32, 32), (64, 16)] * (d.warps > 1)])
    k = 256 // exact.width(dtype) * d.pick([1, 1, 2, 3] if m * n <= 256 else [1])
    a, b = _operand(d, dtype, (m, k)).detached(), _operand(d, _other_dtype(d, dtype), (k, n)).detached()
    total, acc = _accumulator(d, dtype, (m, n), halves=True)
    if d.chance(0.4):
        parent = spellings.accumulator(d.random, d.warps, d.chip)
        width = max(1, 32 // exact.width(dtype)) * d.pick([1, 2] if k * exact.width(dtype) % 512 == 0 else [1])
        a, b = (
            replace(x, text=f"convert_layout({x}, dot_operand({parent}, {i}, {width}))") for i, x in enumerate((a, b))
        )
    return d.define(Term(f"mma({a}, {b}{options(acc=acc)})", total, (m, n), object()))


def _staged(d, dtype, shape, summed):
    """A view of a filled buffer, in either order and perhaps a stage of a ring."""
    flipped, small, by_tma = d.chance(0.5), dtype in exact.FLOATS, d.chance(0.3)
    stored, k_is_last = shape[::-1] if flipped else shape, bool(summed) != flipped
    is_wide = exact.width(dtype) == 16
    transposed = d.chance(0.5) if is_wide else not k_is_last
    layout = spellings.hardware_layout(d.random, stored, dtype, transposed) if d.chance(0.5) else None
    stages = d.pick([(), (), (2,)])
    view = memory_steps.allocate(d, dtype, stages + stored, layout).text
    if stages:
        d.write(f"{view}_stage = {view}[{below(d, 2)}]")
        view += "_stage"
    if by_tma and (k_is_last or is_wide) and not (layout and transposed):
        memory_steps.tma_into(d, view, dtype, stored, small)
    elif d.chance(0.4):
        memory_steps.copy_into(d, view, dtype, stored, small)
    else:
        d.write(f"store({view}, {tile(d, dtype, stored, small)})")
    return f"{view}.T" if flipped else view


def wgmma(d):
    if d.warps < 4:
        return mma(d)
    dtype = d.pick(_ON_TENSOR_CORES)
    m, n = d.pick([(64, 8), (64, 16), (64, 24), (64, 32), (64, 48), (64, 64), (128, 8), (128, 32), (192, 16)])
    k = (
        256
        // exact.width(dtype)
        * d.pick([1, 1, 2, 3, 4] if m == 64 and dtype not in ("i8", "u8", *_FP8) else [1, 1, 2])
    )
    a = _operand(d, dtype, (m, k)).detached() if d.chance(0.4) else _staged(d, dtype, (m, k), 1)
    b = _staged(d, _other_dtype(d, dtype), (k, n), 0)
    total, acc = _accumulator(d, dtype, (m, n), halves=True)
    text = f"wgmma({a}, {b}{options(acc=acc)})"
    if d.chance(0.3) and k <= 64:
        text = f"wgmma({a}, {b}, {text})"
    d.define(Term(text, total, (m, n), object()))
    return d.write("wgmma_wait(0)")


def _streamed(d, dtype, kept, summed, depth, counter, size):
    """One iteration's window of an operand, whose axis `summed` the loop runs along."""
    flipped, extent = d.chance(0.5), max(1, kept + d.pick([0, 0, 16, -3]))
    extents, windows = [extent, extent], [f"{d.pick(['0', 'pid * 16', f'{below(d, 3)} * 8'])} +: {kept}"] * 2
    extents[summed ^ flipped], windows[summed ^ flipped] = depth, f"{counter} +: {size}"
    strides = d.pick(["padded", "padded", "padded", None])
    name = d.tensor(dtype, extents, strides=strides, small=True, per_block=d.chance(0.3))
    text = f"load({name}[{', '.join(windows)}]{d.pick([''] * 9 + [', other=1'])})" + ".T" * flipped
    return f"({text} + 1)" if dtype not in _FP8 and d.chance(0.15) else text


def accumulate(d):
    """The loop of a matmul, which the compiler may pipeline."""
    dtype, m = d.pick([*_ON_TENSOR_CORES, "f64"]), d.pick([32, 64, 64, 128] if d.warps >= 4 else [16, 32])
    n, size = d.pick([16, 32, 48] if m < 128 else [16, 32]), 256 // exact.width(dtype) * d.pick([1, 2])
    depth, counter = d.pick([1, 2, 5, 9]) * size - d.pick([0, 0, 16 * (size > 16), 3]), d.name("k")
    dtypes, layout = (dtype, dtype if dtype not in _FP8 else d.pick(_FP8)), d.layout((m, n), 0.15)
    total, start = "f64" if dtype == "f64" else "f32" if dtype in exact.FLOATS else "i32", d.name("acc")
    d.write(f"{start} = full({total}[{m}, {n}], {d.pick([0, 0, 1])}{options(layout=layout)})")
    with d.block(f"for {counter} in range(0, {d.pick([depth, d.scalar('i32', depth), f'pid * {size}'])}, {size}):"):
        a, b = (_streamed(d, dtypes[i], (m, n)[i], 1 - i, depth, counter, size) for i in (0, 1))
        if d.chance(0.2):
            with d.block(f"if {counter} // {size} % 3 == 2:"):
                d.write(d.pick(["break", "continue", f"{start} = -{start}"]))
        precision = d.pick(['"tf32"', None]) if dtype == "f32" else None
        added = f"{start} + dot({a}, {b}{options(precision=precision)})"
        d.write(f"{start} = {added if d.chance(0.2) else f'dot({a}, {b}, {start}{options(precision=precision)})'}")
    d.define(Term(start, total, (m, n), object() if layout else FREE))


STEPS = {dot: 4, mma: 2, wgmma: 3, accumulate: 5}
