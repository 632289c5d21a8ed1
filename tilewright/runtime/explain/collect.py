"""From a build to its report: the notes sorted onto the source's lines, each with its PTX, and the maps of memory."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from math import inf

from tilewright.lang.errors import CompileError, Error
from tilewright.lang.source import Source
from tilewright.layouts.tensor_memory import COLUMN_BYTES
from tilewright.lowering.memory.allocation import Allocation
from tilewright.lowering.pipeline import Lowered
from tilewright.runtime.builds.build import AmdBuild, Build
from tilewright.runtime.builds.cache import Binary
from tilewright.runtime.explain.notes import find_notes
from tilewright.runtime.explain.report import (
    Backward,
    Catalogue,
    Line,
    MemoryUsage,
    Note,
    NoteKind,
    Report,
    RoleSummary,
    Segment,
)
from tilewright.semantic.ir import ops

_DEFINITION = re.compile(r"(kernel|fn|struct)\b")
_STATEMENT = re.compile(r"[^\s)\]]")


def collect_report(build: Build, backward: Backward | None = None, more_notes: Iterable[Note] = ()) -> Report:
    (binary, problems), lowered = _assembled(build), build.lowered
    mma_version = 3 if any(isinstance(op, ops.Wgmma) for op in lowered.program.body.walk()) else 2
    catalogue = Catalogue(lowered.program.target.matrix_cores or mma_version, lowered.program.target.banks)
    program = lowered.program
    by_line: dict[Source, dict[int, list[Note]]] = {program.span.source: {program.span.line: []}}
    for note in (*find_notes(lowered, build.instance.program, catalogue), *more_notes):
        by_line.setdefault(note.span.source, {}).setdefault(note.span.line, []).append(note)
    for op in program.body.walk():  # A function of scalars has no notes, and still has PTX.
        span = op.span.in_user_code()
        by_line.setdefault(span.source, {}).setdefault(span.line, [])
    ptx = ptx_by_line(build.asm if isinstance(build, AmdBuild) else build.ptx, by_line) if binary else {}
    lines = [
        Line(source, number, _condensed(noted.get(number, [])), ptx.get((source, number), []))
        for source, noted in by_line.items()
        for number in _worth_showing(source, set(noted))
    ]
    used = {shown for line in lines for note in line.notes for shown in note.layouts}
    return Report(
        build.title,
        program.name,
        program.target.name,
        dict(program.statics),
        lowered.interface.threads,
        binary.registers if binary else None,
        binary.spilled_bytes if binary else None,
        any(count != lowered.roles.launch_registers for counts in lowered.roles.registers.values() for count in counts),
        list(dict.fromkeys(_roles(lowered))),
        lines,
        sorted(used, key=lambda shown: (shown.name[0], int(shown.name[1:]))),
        list(_memories(lowered)),
        problems,
        backward,
        build.occupancy if binary and isinstance(build, AmdBuild) else None,
    )


def _assembled(build: Build) -> tuple[Binary | None, list[str]]:
    """Everything but registers and PTX is known without MLIR and ptxas, so their absence is only a warning."""
    try:
        return (binary := build.assembled(warns=False)), list(binary.warnings)
    except CompileError:
        raise
    except Error as error:
        return None, [
            f"there are no register counts and no {'assembly' if isinstance(build, AmdBuild) else 'PTX'}: {error}"
        ]


def ptx_files(ptx: str, sources: Collection[Source]) -> dict[str, Source | None]:
    """For each number by which a `.loc` names a file, which of these it is."""
    known = {os.path.normpath(x.name.encode(errors="replace").decode().replace('"', "'")): x for x in sources}
    files = re.findall(r'^\s*\.file\s+(\d+)\s+"(.*)"', ptx, re.MULTILINE)
    return {number: known.get(os.path.normpath(_unescaped(name))) for number, name in files}


def ptx_by_line(ptx: str, sources: Collection[Source]) -> dict[tuple[Source, int], list[str]]:
    """The instructions that follow each `.loc`, by the source and the line of its file."""
    files = ptx_files(ptx, sources)
    found: dict[tuple[Source, int], list[str]] = defaultdict(list)
    current: list[str] = []
    for line in map(str.strip, ptx.partition(".amdgpu_metadata")[0].splitlines()):
        if location := re.match(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)", line):
            source, number, column = files.get(location[1]), int(location[2]), int(location[3])
            current = found[source, source.in_file(number, column)[0]] if source and number else []
        elif line not in ("", "{", "}") and not line.startswith((".", "//", ";", "$L__tmp", "$L__func")):
            current.append(re.sub(r"\s+", " ", line))
    return found


def _unescaped(name: str) -> str:
    """LLVM writes a name as C would, with each byte outside ASCII in octal."""
    return name.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _condensed(notes: list[Note]) -> list[Note]:
    """Unrolled or peeled copies become one note, and an unnamed value is minor if its line shows its layout anyway.

    The copies of a value may have one layout for different reasons. The nearest reason stands for them all.
    """
    merged: dict[object, Note] = {}
    for note in notes:
        if note.kind in (NoteKind.TILE, NoteKind.BUFFER):
            key = _subject(note), note.span.start, note.span.end
            merged[key] = min(merged.get(key, note), note, key=_distance_of_reason)
        else:
            first = merged.setdefault((note.kind, note.text), note)
            first.count += first is not note and note.kind not in (NoteKind.SCHEDULE, NoteKind.GRADIENT)
    seen: set[object] = {note.layouts for note in merged.values() if note.name}
    for note in merged.values():
        if note.kind is NoteKind.TILE:
            is_slight = note.figures["reason_line"] is None or 1 in note.layouts[0].layout.shape
            note.minor = (_subject(note) if note.name else note.layouts) in seen or (is_slight and not note.name)
            seen.update((_subject(note), note.layouts))
    return list(merged.values())


def _subject(note: Note) -> object:
    return note.kind, note.name, note.figures["type"], note.layouts


def _distance_of_reason(note: Note) -> float:
    line = note.figures["reason_line"]
    return abs(line - note.span.line) if isinstance(line, int) else inf


def _worth_showing(source: Source, active: set[int]) -> Iterator[int]:
    """The line numbers to show: all but those of the kernels, functions and structs that play no part."""
    texts = source.text.rstrip("\n").split("\n")
    first = next(number for number, text in enumerate(texts, 1) if text)
    starts = [
        first,
        *(number for number, text in enumerate(texts[first:], first + 1) if _STATEMENT.match(text)),
        len(texts) + 1,
    ]
    for start, end in zip(starts, starts[1:]):
        numbers = [number for line in range(start, end) for number in source.file_lines(line)]
        if not active.isdisjoint(numbers) or not (source.builtin or _DEFINITION.match(texts[start - 1])):
            yield from numbers


def _roles(lowered: Lowered) -> Iterator[RoleSummary]:
    for op in lowered.program.body.walk():
        for role in op.roles if isinstance(op, ops.Specialize) else ():
            warps, by_warpgroup = lowered.roles.partitions[role.body], lowered.roles.registers.get(op)
            registers = by_warpgroup[warps.warpgroups(lowered.program.target)[0]] if by_warpgroup else None
            registers = registers and min(registers, lowered.program.target.registers_per_thread)
            yield RoleSummary(role.name, warps.first_warp, warps.warps, warps.copies, registers, warps.elected)


def _memories(lowered: Lowered) -> Iterator[MemoryUsage]:
    def regions(allocations: Iterable[Allocation], unit_bytes: int) -> list[Segment]:
        return [
            Segment(x.name, x.offset_bytes // unit_bytes, x.size_bytes // unit_bytes, x.span.in_user_code().line)
            for x in sorted(allocations, key=lambda x: x.offset_bytes)
        ]

    plan, limit = lowered.memory, lowered.program.target.shared_bytes
    yield MemoryUsage("shared memory", "bytes", plan.total_bytes, limit, regions(plan.allocations, 1))
    if plan.tmem:
        columns = regions(plan.tmem.values(), COLUMN_BYTES)
        yield MemoryUsage("tensor memory", "columns", plan.tmem_columns, lowered.program.target.tmem_columns, columns)
