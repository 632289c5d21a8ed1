"""The register layouts of MFMA and WMMA operands and accumulators (AMD's ISA guides, "Matrix Arithmetic Instructions").

An instruction updates a square. The first lanes take one column each, and each further *group* of that many lanes
starts some rows lower. For `v_mfma_f32_16x16x16_f16`:

    accumulator    lane l has column l % 16, and the rows 4 * (l // 16) to 4 * (l // 16) + 3
    A, or B        lane l has row, or column, l % 16, and four positions along K from 4 * (l // 16)

Exchanging A and B *transposes* the accumulator. A lane then has neighbours in a row, which it can store as a vector,
or pass on as the A of another instruction.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.lang.records import record
from tilewright.layouts.memory import CHUNK_BYTES
from tilewright.layouts.registers import REGISTER_BYTES, Bases, RegisterLayout
from tilewright.layouts.shapes import Coordinate, Shape, linear_part, log2, powers_below


@record
class Fragment:
    size: int
    group_rows: tuple[int, ...]
    """For each lane bit above the columns, how many rows lower its lanes start."""
    repeats_operands: bool = False
    """Every group of lanes holds all of K, rather than a share."""
    transposed: bool = False

    def flipped(self, transposed: bool = True) -> Fragment:
        return Fragment(self.size, self.group_rows, self.repeats_operands, transposed)

    @property
    def lanes(self) -> int:
        return self.size << len(self.group_rows)

    @property
    def shares(self) -> int:
        """The number of parts into which the lanes split K."""
        return 1 if self.repeats_operands else 1 << len(self.group_rows)

    def _oriented(self, coordinates: Sequence[Coordinate]) -> Bases:
        return tuple(at[::-1] if self.transposed else at for at in coordinates)

    @property
    def lane(self) -> Bases:
        return self._oriented([*((0, n) for n in powers_below(self.size)), *((n, 0) for n in self.group_rows)])

    @property
    def register(self) -> Bases:
        return self._oriented([(n, 0) for n in powers_below(self.size) if n not in self.group_rows])

    @property
    def held(self) -> Bases:
        """The first lane's elements, in the order of the instruction's registers."""
        return self._oriented([(row, 0) for row in range(self.size) if not row & sum(self.group_rows)])

    def operand_lanes(self, k_width: int) -> Bases:
        """The lane bases of A. Those of B are their transposes."""
        groups = [(0, 0 if self.repeats_operands else k_width << i) for i in range(len(self.group_rows))]
        return (*((n, 0) for n in powers_below(self.size)), *groups)

    def is_accumulator(self, layout: RegisterLayout) -> bool:
        return layout.is_permutation and layout.lane == self.lane and set(self.register) <= set(layout.register)

    def accumulators(self, shape: Shape, warps: int) -> list[RegisterLayout]:
        """A layout for each split of the warps over rows and columns, the squarest warp tile first."""
        rows = [(step, 0) for step in powers_below(linear_part(shape[0]), self.size)]
        columns = [(0, step) for step in powers_below(linear_part(shape[1]), self.size)]
        bits = min(log2(warps), len(rows) + len(columns))
        splits = range(max(0, bits - len(columns)), min(bits, len(rows)) + 1)
        ranked = sorted(splits, key=lambda down: ((shape[0] >> down) + (shape[1] >> bits - down), -down))
        threads = ([*self.lane, *columns[: bits - down], *rows[:down]] for down in ranked)
        return [RegisterLayout.spread(shape, each, warps, self.lanes) for each in threads]

    def accumulator_for(
        self, a: RegisterLayout | None, b: RegisterLayout | None, shape: Shape
    ) -> RegisterLayout | None:
        """The accumulator whose warps own the rows of `a` and the columns of `b`, if there is one."""
        if not (given := a or b) or any(extent % self.size for extent in shape):
            return None
        warps = [(a.warp[i][0] if a else 0, b.warp[i][1] if b else 0) for i in range(len(given.warp))]
        if not (a and b):
            spare = powers_below(linear_part(shape[1 if a else 0]), self.size)
            warps = [w if any(w) or not spare else (0, spare.pop(0)) if a else (spare.pop(0), 0) for w in warps]
        layout = RegisterLayout.from_threads(shape, [*self.lane, *warps], self.lanes)
        return layout if self.is_accumulator(layout) else None

    def operand(self, accumulator: RegisterLayout, index: int, depth: int, k_width: int) -> RegisterLayout:
        """The layout of A (index 0) or B (index 1). `depth` is the extent of K."""
        threads = [*self.operand_lanes(k_width), *((basis[index], 0) for basis in accumulator.warp)]
        layout = RegisterLayout.from_threads((accumulator.shape[index], depth), threads, self.lanes)
        return layout.permuted((1, 0)).canonical() if index else layout


MFMA_16, MFMA_32, MFMA_F64 = Fragment(16, (4, 8)), Fragment(32, (4,)), Fragment(16, (1, 2))
WMMA = {1: Fragment(16, (1,), repeats_operands=True), 2: Fragment(16, (8,))}
"""By version: 1 is RDNA 3's, and 2 is RDNA 4's."""


@record
class MatrixCores:
    """The matrix instructions of one chip. `kind` is "mfma" or "wmma", and `version` is as in that layout."""

    kind: str
    version: int

    def fragments(self, acc_bytes: int) -> list[Fragment]:
        """The first is the usual one: AMD's tuning guide finds 16x16 MFMAs faster than 32x32 ones in a matmul."""
        plain = [WMMA[self.version]] if self.kind == "wmma" else [MFMA_F64] if acc_bytes == 8 else [MFMA_16, MFMA_32]
        return [fragment.flipped(transposed) for fragment in plain for transposed in (True, False)]

    def fragment_of(self, accumulator: RegisterLayout, acc_bytes: int) -> Fragment:
        return next(x for x in self.fragments(acc_bytes) if x.is_accumulator(accumulator))

    @property
    def repeats_operands(self) -> bool:
        return self.fragments(REGISTER_BYTES)[0].repeats_operands

    @property
    def vector_depth_bytes(self) -> int:
        """How much of K gives each lane a whole vector."""
        return CHUNK_BYTES * self.fragments(REGISTER_BYTES)[0].shares

    def layouts(
        self,
        known: Sequence[RegisterLayout | None],
        shape: Shape,
        depth: int,
        sizes: tuple[int, int],
        warps: int,
        is_reduced: bool,
    ) -> Iterator[tuple[RegisterLayout, RegisterLayout, RegisterLayout]]:
        """Layouts of A, B and the accumulator that go together. `sizes` has an operand's bytes and the accumulator's.

        A lane may hold any positions along K, if it holds the same of both operands. Where rows are reduced, a
        32x32 fragment is offered first, as it spreads a row over two lanes and not four.
        """
        (a, b, *sums), fragments = known, self.fragments(sizes[1])
        found = [(x, acc) for acc in sums for x in fragments if acc and x.is_accumulator(acc)]
        for fragment in fragments:
            # An operand in the layout of a 32x32 instruction asks for one. Any other layout says where the warps go.
            is_asked = any(x and x.lane[log2(fragment.size) - 1][i] for i, x in enumerate((a, b)))
            if (fragment is fragments[0] or is_asked) and (acc := fragment.accumulator_for(a, b, shape)):
                found.append((fragment, acc))
        large = MFMA_32.flipped()
        if (
            is_reduced
            and large in fragments
            and linear_part(shape[0]) >= large.size * warps
            and shape[1] % large.size == 0
        ):
            found += [(large, acc) for acc in large.accumulators(shape, warps) if not any(at[1] for at in acc.warp)]
        found += [(fragments[0], acc) for acc in fragments[0].accumulators(shape, warps)]
        for fragment, acc in dict.fromkeys(found):
            most = linear_part(depth) // fragment.shares
            given = [x.lane[log2(fragment.size)][1 - i] for i, x in enumerate((a, b)) if x]
            widths = [min(most, CHUNK_BYTES // sizes[0]), *(n for n in given if n in powers_below(2 * most))]
            for width in dict.fromkeys(widths):
                yield fragment.operand(acc, 0, depth, width), fragment.operand(acc, 1, depth, width), acc
