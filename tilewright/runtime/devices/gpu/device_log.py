"""Reads what a kernel wrote to its log: printed messages, a failed assertion, or a wait that never ended."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

import tilewright.simulator as simulator
from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import unflatten
from tilewright.lowering.abi import LOG_ENTRIES, LOG_ENTRY, LOG_HEADER, LOG_RECORD_BYTES, Printed, Site, SiteKind
from tilewright.runtime.calls.plans import Grid
from tilewright.semantic.ir.dtypes import DTYPES, UNSIGNED_OF_BYTES

Read = Callable[[int, int], bytes]
"""Takes an offset and a size, and returns those bytes of the log."""
_Element = tuple[int, int, int]
"""A printed element: the index of its argument to `print`, its row-major position in that, and its bits."""


def report(read: Read, sites: Sequence[Site], grid: Grid, out: Callable[[str], None] = print) -> None:
    """Prints the messages block by block, and then raises `LaunchError` if the kernel logged a failure."""
    requested, failed, block, copy, *details = struct.unpack(LOG_HEADER, read(0, LOG_RECORD_BYTES))
    entries = read(LOG_RECORD_BYTES, min(requested, LOG_ENTRIES) * LOG_RECORD_BYTES)
    for message in _messages(entries, sites, grid):
        out(message)
    if requested > LOG_ENTRIES:
        out(f"... and {requested - LOG_ENTRIES:,} more printed elements, for which the log had no room")
    if failed:
        raise _failure(sites[failed - 1], _block(block, grid), copy, *details)


def _messages(entries: bytes, sites: Sequence[Site], grid: Grid) -> Iterator[str]:
    sizes = [max(1, sum(prod(x.shape) for x in site.items if isinstance(x, Printed))) for site in sites]
    started: defaultdict[tuple[int, int, int], list[_Element]] = defaultdict(list)
    complete = []
    for site, copy, item, block, position, bits in struct.iter_unpack(LOG_ENTRY, entries):
        started[block, site, copy].append((item, position, bits))
        if len(started[block, site, copy]) == sizes[site]:
            complete.append((block, sites[site], copy, started.pop((block, site, copy))))
    for block, place, copy, elements in sorted(complete, key=lambda message: message[0]):
        items = [x if isinstance(x, str) else _value(x, at, elements) for at, x in enumerate(place.items)]
        yield simulator.format_message(_block(block, grid), place.role, copy, items)


def _value(printed: Printed, item: int, elements: Sequence[_Element]) -> np.ndarray:
    dtype = DTYPES[printed.dtype]
    bits = np.array([bits for at, _, bits in sorted(elements) if at == item], np.uint64)
    return bits.astype(UNSIGNED_OF_BYTES[dtype.bytes].numpy).view(dtype.numpy).reshape(printed.shape)


def _block(number: int, grid: Grid) -> Grid:
    z, y, x = unflatten(number, grid[::-1])
    return x, y, z


def _failure(site: Site, block: Grid, copy: int, first: int, second: int) -> LaunchError:
    who = f"block {block}" + (f", role `{site.role}`, copy {copy}" if site.role else "")
    text = " ".join(item for item in site.items if isinstance(item, str))
    if site.kind is SiteKind.HANG:
        message = f"the kernel hung in {who}: `{text}[{first}]` never completed a phase of parity {second}"
    else:
        message = f"an assertion failed in {who}{f', at element {first}' if first else ''}{text and ': '}{text}"
    margin = " " * len(str(site.line))
    return LaunchError(
        f"{message}\n{margin}--> {site.file}:{site.line}\n{site.line} | {site.source_line}\n"
        f"{margin} = help: `.simulate` or `tile run --simulate` explains it on the CPU"
    )
