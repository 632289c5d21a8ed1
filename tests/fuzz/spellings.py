"""Random shapes, and the source text of random layouts for them."""

from math import prod

from fuzz import exact
from tilewright.targets import TARGETS

MOST_REGISTERS = 24
"""For one tile in one thread. Compile time grows with it."""


def linear_part(extent):
    return extent & -extent


def powers_below(limit):
    return [1 << i for i in range(limit.bit_length() - 1)]


def is_extent(number):
    return 0 < number // linear_part(number or 1) <= 15


def fits(shape, warps):
    linear = linear_part(prod(shape))
    registers = prod(shape) // linear * max(1, linear // (32 * warps))
    return len(shape) <= 4 and all(map(is_extent, shape)) and registers <= MOST_REGISTERS and prod(shape) <= 3072


def factored(random, number, rank):
    """The number as a product of this many extents."""
    extents = [1] * rank
    extents[random.randrange(rank)] = number // linear_part(number)
    for _ in powers_below(linear_part(number)):
        extents[random.randrange(rank)] *= 2
    return tuple(extents)


def shape(random, warps, rank=None):
    rank = rank or random.choice([1, 2, 2, 2, 3])
    while True:
        linear = max(1, 32 * warps * random.choice([1, 1, 2, 4, 4, 8]) >> random.choice([0, 0, 0, 1, 2, 4, 7]))
        found = tuple(n * random.choice([1] * 16 + [3, 3, 3, 5, 7, 11]) for n in factored(random, linear, rank))
        if fits(found, warps):
            return found


def register_layout(random, shape, warps, chip=TARGETS["sm_90a"]):
    repeats = prod(shape) // linear_part(prod(shape))
    most = max(2 * MOST_REGISTERS, repeats, prod(shape) // (chip.lanes * warps))
    while True:
        spell = random.choice([_blocked, _blocked, _sliced, _linear, _linear, _fragment])
        text, size = spell(random, shape, warps, chip)
        if text and size * repeats <= most:
            return text


def _blocked(random, shape, warps, chip):
    """Each returns the text, and how many registers one repeat takes."""
    counts = random.choice([1, 2, 4, 8]), chip.lanes, warps
    per_thread, lanes, groups = (factored(random, n, len(shape)) for n in counts)
    order = random.sample(range(len(shape)), len(shape))
    size = prod(max(min(a, n), n // (b * c)) for n, a, b, c in zip(map(linear_part, shape), per_thread, lanes, groups))
    return f"blocked({list(per_thread)}, {list(lanes)}, {list(groups)}, {order})", size


def _sliced(random, shape, warps, chip):
    axis = random.randint(0, len(shape))
    parent, size = _blocked(random, (*shape[:axis], 1, *shape[axis:]), warps, chip)
    return f"sliced({parent}, {axis})", size


def _bits(shape, order):
    return [
        [step * (i == axis) for i in range(len(shape))]
        for axis in order
        for step in powers_below(linear_part(shape[axis]))
    ]


def _mix(random, bases):
    for _ in range(random.randint(1, 3) if len(bases) > 1 else 0):
        i, j = random.sample(range(len(bases)), 2)
        bases[i] = [a ^ b for a, b in zip(bases[i], bases[j])]


def _linear(random, shape, warps, chip):
    lanes = len(powers_below(chip.lanes))
    threads, bases = lanes + len(powers_below(warps)), _bits(shape, range(len(shape)))
    random.shuffle(bases)
    for _ in range(max(threads - len(bases), random.choice([0, 0, 1, 2]))):
        bases.insert(random.randint(0, min(len(bases), threads - 1)), [0] * len(shape))
    if random.random() < 0.4:
        _mix(random, bases)
    return f"linear({bases[threads:]}, {bases[:lanes]}, {bases[lanes:threads]})", 1 << len(bases) - threads


def accumulator(random, warps, chip, sizes=(16, 32), bits=32):
    """One that the chip's `mma` takes. An MFMA's side is one of the `sizes`."""
    split, cores = list(factored(random, warps, 2)), chip.matrix_cores
    if not cores:
        return f"mma_layout(2, {split}, [16, 8])"
    transposed = random.random() < 0.5
    if cores.kind == "wmma":
        return f"wmma_layout({cores.version}, {split}, {transposed})"
    return f"mfma_layout({cores.version}, {split}, {[random.choice(sizes)] * 2}, {transposed}, {bits})"


def _fragment(random, shape, warps, chip):
    if len(shape) != 2:
        return None, 0
    parent, size = accumulator(random, warps, chip), linear_part(prod(shape))
    size //= min(8, linear_part(min(shape))) * 2
    operand = f"dot_operand({parent}, {random.randrange(2)}, {random.choice([1, 2, 4])})"
    return random.choice([parent, operand]), size


def shared_layout(random, shape, dtype):
    rank = random.choice([len(shape), min(2, len(shape))])
    slab, order, kind = shape[len(shape) - rank :], random.sample(range(rank), rank), random.randrange(4)
    transposed = random.random() < 0.5
    if kind == 0 and rank > 1 and (hardware := hardware_layout(random, shape, dtype, transposed)):
        return hardware
    if kind == 1:
        pairs = [[random.choice([4, 16, 32, 64]), random.choice([1, 2, 8])] for _ in range(random.randint(1, 2))]
        return f"padded({pairs}, {order})"
    if kind == 2 and (bases := _bits(slab, order)):
        _mix(random, bases)
        return f"shared_linear({bases})"
    return f"swizzled({random.choice([1, 2, 4, 8])}, {random.choice([1, 2, 4])}, {random.choice([1, 4, 8])}, {order})"


def hardware_layout(random, shape, dtype, transposed):
    row_bytes = shape[-1 - transposed] * exact.width(dtype) // 8
    widths = [width for width in (32, 64, 128) if row_bytes % width == 0 and shape[-2 + transposed] % 8 == 0]
    return f"nvmma({random.choice(widths)}, {exact.width(dtype)}, {transposed})" if widths else None
