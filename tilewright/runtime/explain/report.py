"""What `tile explain` found out about a build, as data. The text, the JSON and the page all come from this."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from tilewright.lang.diagnostics import plural
from tilewright.lang.source import Source, Span
from tilewright.layouts.banks import Banks
from tilewright.layouts.instructions.amd.fragments import MatrixCores
from tilewright.layouts.memory import SharedLayout
from tilewright.layouts.pictures import Bound, Picture, picture
from tilewright.layouts.registers import RegisterLayout
from tilewright.layouts.shapes import show
from tilewright.layouts.spelling import spell_registers, spell_shared
from tilewright.semantic.ir.core import Value


class NoteKind(Enum):
    TILE = "tile"
    BUFFER = "buffer"
    GLOBAL = "global"
    SHARED = "shared"
    TMEM = "tmem"
    CONVERSION = "convert"
    REDUCTION = "reduce"
    SORT = "sort"
    MMA = "product"
    BARRIER = "barrier"
    SCHEDULE = "schedule"
    GRADIENT = "gradient"


@dataclass(frozen=True)
class NamedLayout:
    """A layout, under the short name that the notes use."""

    name: str
    layout: Bound
    element_bytes: int
    mma_version: int | MatrixCores
    banks: Banks

    @cached_property
    def spelling(self) -> str:
        if isinstance(self.layout, RegisterLayout):
            return spell_registers(self.layout, self.mma_version)
        if isinstance(self.layout, SharedLayout):
            return spell_shared(self.layout, self.element_bytes)
        return str(self.layout)

    @property
    def summary(self) -> str:
        if not isinstance(layout := self.layout, RegisterLayout):
            is_plain = layout == SharedLayout.row_major(layout.shape)
            return f"{8 * self.element_bytes}-bit elements" + ", row-major" * is_plain
        copies = 1 << layout.replica_bits.bit_count()
        return f"{layout.size} in each of {layout.lanes * layout.warps} threads" + f", {copies} copies" * (copies > 1)

    def picture(self) -> Picture:
        return picture(
            f"{self.name} = {self.spelling} on {show(self.layout.shape)}", self.layout, self.element_bytes, self.banks
        )


class Catalogue:
    """Numbers the layouts as they are met: L1, L2 in registers, S1 in shared memory and T1 in tensor memory."""

    def __init__(self, mma_version: int | MatrixCores, banks: Banks) -> None:
        self._mma_version, self._banks = mma_version, banks
        self._known: dict[tuple[Bound, int], NamedLayout] = {}

    def of_value(self, value: Value) -> NamedLayout:
        layout = value.layout or value.shared_layout or value.tmem_layout
        assert layout is not None, value
        return self.of(layout, value.dtype.bytes)

    def of(self, layout: Bound, element_bytes: int = 4) -> NamedLayout:
        letter = "L" if isinstance(layout, RegisterLayout) else "S" if isinstance(layout, SharedLayout) else "T"
        key = layout, 4 if letter == "L" else element_bytes
        if key not in self._known:
            number = 1 + sum(each.name[0] == letter for each in self._known.values())
            self._known[key] = NamedLayout(f"{letter}{number}", *key, self._mma_version, self._banks)
        return self._known[key]


@dataclass
class Note:
    kind: NoteKind
    span: Span
    """The location, which is always in the user's own code."""
    text: str
    layouts: tuple[NamedLayout, ...] = ()
    figures: dict[str, object] = field(default_factory=dict)
    """The numbers and names in the text, as `--json` gives them."""
    slow: bool = False
    """Whether the op costs time that another layout or shape could save."""
    name: str | None = None
    """The name of the value that the note describes."""
    minor: bool = False
    """Whether it is about an unnamed value in a layout that its line already shows. The text leaves it out."""
    count: int = 1
    """How often the lowered program has the op, after inlining and unrolling."""
    view: Picture | None = None
    """What one wavefront asks of the banks, for an access that conflicts."""
    table: tuple[str, ...] = ()
    """The lines of a loop's schedule, in aligned columns."""


@dataclass(frozen=True)
class Line:
    source: Source
    number: int
    notes: list[Note]
    ptx: list[str]

    @property
    def text(self) -> str:
        return self.source.quote(self.number)


@dataclass(frozen=True)
class Segment:
    """A part of shared memory, in bytes, or of tensor memory, in columns."""

    name: str
    offset: int
    size: int
    line: int


@dataclass(frozen=True)
class MemoryUsage:
    title: str
    unit: str
    used: int
    limit: int
    regions: list[Segment]


@dataclass(frozen=True)
class RoleSummary:
    name: str
    first_warp: int
    warps: int
    copies: int
    registers: int | None
    one_thread: bool

    def __str__(self) -> str:
        last = self.first_warp + self.warps * self.copies - 1
        parts = [f"warps {self.first_warp}-{last}" if last > self.first_warp else f"warp {last}"]
        parts += [f"{self.copies} copies"] * (self.copies > 1) + ["run by one thread"] * self.one_thread
        parts += [f"limited to {self.registers} registers a thread"] * bool(self.registers)
        return f"{self.name}: {', '.join(parts)}"


@dataclass(frozen=True)
class Temporary:
    name: str
    type: str
    bytes: int
    saved: bool
    """Whether it lives from the forward pass to the backward one."""


@dataclass(frozen=True)
class Backward:
    wanted: list[str]
    dimensions: dict[str, int]
    """The sizes that the choices and the bytes are for."""
    kernels: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    workspace: list[Temporary] = field(default_factory=list)
    refusal: str | None = None

    @property
    def summary(self) -> list[str]:
        if self.refusal:
            return self.refusal.splitlines()
        sizes = ", ".join(f"{name}={size}" for name, size in self.dimensions.items())
        lines = [f"gradients of {', '.join(self.wanted)}" + f", planned for {sizes}" * bool(sizes)]
        lines.append(f"kernels: {', '.join(self.kernels) or 'none, since no result depends on those'}")
        lines.append(f"kept from the forward pass: {', '.join(self.kept) or 'nothing'}")
        lines.append(f"workspace: {sum(x.bytes for x in self.workspace):,} bytes")
        return lines + [f"{x.bytes:>17,}  {x.name}: {x.type}{', saved' * x.saved}" for x in self.workspace]


@dataclass(frozen=True)
class Report:
    title: str
    kernel: str
    target: str
    parameters: dict[str, str]
    threads: int
    registers: int | None
    """Registers per thread, as ptxas reports them. None if there is no toolchain, which a warning then says."""
    spilled_bytes: int | None
    trades_registers: bool
    """Whether some role has another limit than the launch gives it."""
    roles: list[RoleSummary]
    lines: list[Line]
    layouts: list[NamedLayout]
    memories: list[MemoryUsage]
    warnings: list[str]
    backward: Backward | None = None
    """Only if it was asked for."""
    occupancy: int | None = None
    """Only for an AMD GPU."""

    @property
    def notes(self) -> list[Note]:
        return [note for line in self.lines for note in line.notes]

    @property
    def headline(self) -> list[str]:
        conversions = sum(note.count for note in self.notes if note.kind is NoteKind.CONVERSION)
        traded = " until the roles set their own limits" * self.trades_registers
        parts = [f"{self.threads} threads", *[f"{self.registers} registers each{traded}"] * bool(self.registers)]
        parts += [f"{self.spilled_bytes:,} bytes spilled by each"] if self.spilled_bytes else []
        parts += [f"occupancy {self.occupancy} (waves on each SIMD)"] if self.occupancy else []
        parts += [f"{memory.used:,} {memory.unit} of {memory.title}" for memory in self.memories]
        return [*parts, plural(conversions, "layout conversion")]
