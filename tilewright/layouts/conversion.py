"""Plans for moving a tile from one register layout to another, by the cheapest route."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod

from tilewright.lang.records import record
from tilewright.layouts.banks import Banks
from tilewright.layouts.gf2 import Subspace, combine
from tilewright.layouts.memory import CHUNK_BYTES, SharedLayout
from tilewright.layouts.registers import REGISTER_BYTES, Bases, RegisterLayout
from tilewright.layouts.shapes import Coordinate, coordinate_bits, is_power_of_two, linear_shape, log2
from tilewright.layouts.shared_access import SharedAccess, Window, plan_shared_access

SCRATCH_BYTES = 32 << 10
"""A larger tile passes through shared memory in rounds, where its layouts allow."""
_BARRIER_COST = 24
SHUFFLE_COST = 2


@record
class WithinWarp:
    """A conversion in which no data leaves its warp: registers are renamed, or shuffled between lanes.

    `register` and `threads` have a pair (source register, source lane) for each register bit and thread bit of the
    destination. To find where an element comes from, start at register 0 of the same thread, and XOR in the pairs of
    its set bits. If the source register depends on the thread, every candidate is fetched and the thread selects one.
    """

    register: tuple[tuple[int, int], ...]
    threads: tuple[tuple[int, int], ...]
    word: Bases
    """The register bases, common to both layouts, whose elements are packed into one 32-bit shuffle."""
    cost: int

    @property
    def crosses_threads(self) -> bool:
        return any(lane for _, lane in self.register + self.threads)

    @property
    def route(self) -> str:
        return "shuffles" if self.crosses_threads else "renaming registers"


@record
class ThroughShared:
    """A conversion in rounds. Each writes a part of the tile to scratch memory, runs a barrier, and reads it back."""

    source: RegisterLayout
    """This and `destination` are the layouts of one round, over a flat index of its elements."""
    destination: RegisterLayout
    window: Window
    write: SharedAccess
    read: SharedAccess
    rounds: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
    """For each round, the registers of the whole source and destination that it moves."""

    route = "shared memory"

    @property
    def scratch_bytes(self) -> int:
        return self.window.layout.size * self.window.element_bytes

    @property
    def stays_in_warps(self) -> bool:
        """Whether each warp reads just what it wrote, and no other warp holds that."""
        layouts = self.source, self.destination
        return self.source.warp == self.destination.warp and all(
            x.is_permutation and not x.replica_bits for x in layouts
        )

    @property
    def cost(self) -> int:
        return len(self.rounds) * (self.write.cost + self.read.cost + 2 * _BARRIER_COST)


Conversion = WithinWarp | ThroughShared


@lru_cache(maxsize=4096)
def plan_conversion(
    source: RegisterLayout,
    destination: RegisterLayout,
    element_bytes: int,
    banks: Banks,
    stmatrix: bool = True,
    scratch_bytes: int = SCRATCH_BYTES,
) -> Conversion:
    """Chooses the cheapest route. Both layouts must be canonical, with the same shape and the same threads."""
    near = within_warp(source, destination, element_bytes)
    if near and (not near.crosses_threads or near.cost <= 2 * _BARRIER_COST):
        return near
    far = through_shared(source, destination, element_bytes, banks, stmatrix, scratch_bytes)
    return near if near and near.cost <= far.cost else far


def is_trivial(source: RegisterLayout, destination: RegisterLayout) -> bool:
    """Whether each thread already holds all its elements of the destination, so that no data crosses threads."""
    plan = within_warp(source, destination, REGISTER_BYTES)
    return plan is not None and not plan.crosses_threads


def within_warp(source: RegisterLayout, destination: RegisterLayout, element_bytes: int) -> WithinWarp | None:
    pack, bits = source.pack, len(source.register)
    reachable = Subspace(map(pack, source.register + source.lane))
    wanted = [pack(basis) for basis in destination.register]
    wanted += [pack(old) ^ pack(new) for old, new in zip(source.threads, destination.threads)]
    moves = []
    for vector in wanted:
        if (found := reachable.solve(vector)) is None:
            return None
        moves.append((found & (1 << bits) - 1, found >> bits))
    register, threads = tuple(moves[: len(destination.register)]), tuple(moves[len(destination.register) :])
    word = tuple(basis for basis in destination.register if basis in source.register)
    word = word[: max(0, log2(REGISTER_BYTES) - log2(element_bytes))]
    choices = 1 << Subspace(number for number, _ in threads).rank
    words = (destination.size >> len(word)) * max(1, element_bytes // REGISTER_BYTES)
    shuffles = choices if any(lane for _, lane in moves) else 0
    return WithinWarp(register, threads, word, words * (shuffles * SHUFFLE_COST + choices - 1))


@lru_cache(maxsize=1024)
def through_shared(
    source: RegisterLayout,
    destination: RegisterLayout,
    element_bytes: int,
    banks: Banks,
    stmatrix: bool,
    scratch_bytes: int,
) -> ThroughShared:
    kept = _bits_per_round(source, destination, scratch_bytes // element_bytes)
    together = len(source.repeats) if prod(source.shape) * element_bytes <= scratch_bytes else 1
    (old, old_rounds), (new, new_rounds) = (_one_round(layout, kept, together) for layout in (source, destination))
    rounds = tuple((old_rounds[key], new_rounds[key]) for key in old_rounds)
    plans = []
    for shared in swizzles(old, new, element_bytes, banks):
        window = Window.whole(shared, element_bytes)
        write = plan_shared_access(old, window, banks.for_writes, stmatrix)
        read = plan_shared_access(new, window, banks, True)
        plans.append(ThroughShared(old, new, window, write, read, rounds))
    return min(plans, key=lambda plan: plan.cost)


def _bits_per_round(source: RegisterLayout, destination: RegisterLayout, elements: int) -> list[int]:
    """The coordinate bits that vary within a round. The rest number the rounds, and are register bits on both sides."""
    kept = [source.pack(bit) for bit in coordinate_bits(source.shape)]
    for bit in reversed(kept[:]):
        users = [
            [basis for basis in layout.register + layout.threads if layout.pack(basis) & bit]
            for layout in (source, destination)
        ]
        basis = source.unpack(bit)
        free = users == [[basis], [basis]] and basis in source.register and basis in destination.register
        if free and 1 << len(kept) > elements:
            kept.remove(bit)
    return kept


def _one_round(
    layout: RegisterLayout, kept: Sequence[int], repeats: int
) -> tuple[RegisterLayout, dict[tuple[int, int], tuple[int, ...]]]:
    def flat(vector: int) -> Coordinate:
        return (sum(1 << i for i, bit in enumerate(kept) if vector & bit),)

    register, threads = ([flat(layout.pack(basis)) for basis in bases] for bases in (layout.register, layout.threads))
    part = RegisterLayout.of((repeats << len(kept),), register, threads, layout.lanes).canonical()
    rounds: dict[tuple[int, int], list[int]] = {}
    per_repeat = 1 << len(layout.register)
    for number in range(layout.size):
        repeat, vector = number // per_repeat, layout.pack(layout.held[number % per_repeat])
        registers = rounds.setdefault((repeat // repeats, vector & ~sum(kept)), [0] * part.size)
        registers[part.register_at[(repeat % repeats << len(kept) | flat(vector)[0],)]] = number
    return part, {key: tuple(registers) for key, registers in rounds.items()}


def swizzles(first: RegisterLayout, second: RegisterLayout, element_bytes: int, banks: Banks) -> Iterator[SharedLayout]:
    """Candidate shared layouts for a buffer that both register layouts access, derived to avoid bank conflicts.

    Each starts from a *run*: the bases whose elements are to be contiguous, so that one vector or matrix row covers
    them.
    """
    room, word = log2(CHUNK_BYTES // element_bytes), max(0, log2(REGISTER_BYTES) - log2(element_bytes))
    common = [basis for basis in first.register if basis in second.register]
    runs = [common[:room]]
    for layout in (first, second):
        registers = common + [basis for basis in layout.register if basis not in common]
        runs.append(registers[:room])
        if banks.has_ldmatrix:
            runs += [[*registers[:word], *layout.lane[:2]][:room], list(layout.lane[2:])[:room]]
    packed = ([first.pack(basis) for basis in run] for run in dict.fromkeys(map(tuple, runs)))
    usable = [run for run in packed if all(map(is_power_of_two, run)) and len(set(run)) == len(run)]
    for run in usable or [[]]:
        for one, other in product(*(_wavefronts(layout, run, element_bytes, banks) for layout in (first, second))):
            atom = _spread_over_banks(
                run, one, other, prod(linear_shape(first.shape)), banks.line_bytes // element_bytes
            )
            yield SharedLayout.of(first.shape, map(first.unpack, atom), reversed(range(len(first.shape))))


def _wavefronts(layout: RegisterLayout, run: list[int], element_bytes: int, banks: Banks) -> list[list[int]]:
    """The bases that vary within one wavefront, for each instruction that could access the run."""
    lanes, registers = [layout.pack(basis) for basis in layout.lane], [layout.pack(b) for b in layout.register]
    vector = next((i for i, bit in enumerate(run) if bit not in registers), len(run))
    masks = dict.fromkeys(tuple(x.lane_masks(element_bytes << vector, layout.lanes)) for x in (banks, banks.for_writes))
    options = [[combine(lanes, mask) for mask in each] for each in masks]
    if not banks.has_ldmatrix:
        return options
    if run[-2:] == lanes[:2]:
        options.append(lanes[2:])
    if run == lanes[2:]:
        options.append([*registers[:1], *lanes[:2]])
    return options


def _spread_over_banks(run: list[int], one: list[int], other: list[int], size: int, line_size: int) -> list[int]:
    """Returns offset bases: the run, then the bits that pick a bank, then those that pick a line of the banks.

    Two lanes conflict when they differ by line bits alone. So the line bits are chosen outside the span of either
    side's lanes: bits that neither uses, and sums of one bit from each.
    """
    units = [1 << i for i in range(log2(size))]
    spans = Subspace([*run, *one]), Subspace([*run, *other])
    lines: list[int] = []
    wanted = max(0, len(units) - log2(line_size))
    for vector in [*reversed(units), *(a ^ b for a in reversed(one) for b in reversed(other))]:
        if len(lines) < wanted and vector not in spans[0] and vector not in spans[1]:
            lines.append(vector)
            for span in spans:
                span.add(vector)
    taken = Subspace([*run, *lines])
    return [*run, *(bit for bit in units if taken.add(bit)), *reversed(lines)]
