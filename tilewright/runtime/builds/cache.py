"""The on-disk cache of compiled kernels. Any failure to read or write it counts as a cache miss.

An entry is one file: `MAGIC`, the SHA-256 of the key and the rest, a line of JSON, and the machine code: a cubin,
a code object, or an object file for the CPU.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.lang.errors import Error
from tilewright.lang.interrupts import import_whole
from tilewright.lang.records import record
from tilewright.lowering.abi import Interface
from tilewright.runtime.builds.interfaces import interface_from_json, interface_to_json

MAGIC = b"tilewright build 1\n"
MAX_BYTES = 1 << 30
_SUFFIX = ".build"
_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}\.build")
_TEMPORARY = re.compile(_ENTRY.pattern + r"\.\w+\.draft")
_TEMPORARY_LIFE_NS = 3600 * 10**9
_COMPILER = ("lang", "layouts", "targets", "semantic", "lowering")


@record
class Binary:
    """The machine code of a build, and everything needed to launch it."""

    interface: Interface
    assembly: str
    code: bytes
    """A cubin, or an AMD code object."""
    registers: int
    warnings: tuple[str, ...]
    caution: int = 0
    """The `Caution` with which it was lowered."""
    spilled_bytes: int = 0
    """For each thread. A spill that is too small for a warning counts too."""


def folder() -> Path:
    chosen = os.environ.get("TILEWRIGHT_CACHE") or import_whole("platformdirs").user_cache_dir("tilewright")
    return Path(os.path.expanduser(chosen))


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def key_of(*parts: object) -> str:
    """Hashes the parts' `repr` and the compiler's own source, so that an edit to the compiler invalidates the cache."""
    return digest_of((_compiler_digest(), parts))


def read_entry(key: str) -> tuple[dict[str, Any], bytes] | None:
    """The fields and the machine code."""
    path = folder() / (key + _SUFFIX)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    body = data[len(MAGIC) + _DIGEST_BYTES :]
    if not data.startswith(MAGIC + _digest(key, body)):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    line, _, code = body.partition(b"\n")
    try:
        return json.loads(line), code
    except ValueError:
        return None


def write_entry(key: str, fields: dict[str, Any], code: bytes) -> None:
    body = json.dumps(fields).encode() + b"\n" + code
    with contextlib.suppress(OSError):
        replace_file(folder() / (key + _SUFFIX), MAGIC + _digest(key, body) + body)
        evict()


def read(key: str) -> Binary | None:
    if not (entry := read_entry(key)):
        return None
    fields, code = entry
    try:
        figures = fields["registers"], tuple(fields["warnings"]), fields["caution"], fields["spilled_bytes"]
        return Binary(interface_from_json(fields), fields["assembly"], code, *figures)
    except Error as error:
        warnings.warn(f"compiling again, because {error}", RuntimeWarning, stacklevel=1)
        return None
    except (ValueError, KeyError, TypeError):
        return None


def write(key: str, binary: Binary) -> None:
    fields = {name: getattr(binary, name) for name in ("assembly", "registers", "warnings", "caution", "spilled_bytes")}
    write_entry(key, interface_to_json(binary.interface) | fields, binary.code)


def replace_file(path: Path, data: bytes) -> None:
    """Writes the file atomically: a reader sees the old content or the new, never a part."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(".draft", f"{path.name}.", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


class CacheEntry(NamedTuple):
    used_ns: int
    size_bytes: int
    path: Path


def entries(pattern: re.Pattern[str] = _ENTRY) -> list[CacheEntry]:
    """The entries, most recently used first. The folder may hold other files, so names must match `pattern`."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as listing:
        for item in (item for item in listing if pattern.fullmatch(item.name)):
            with contextlib.suppress(OSError):
                status = item.stat()
                found.append(CacheEntry(status.st_mtime_ns, status.st_size, Path(item.path)))
    return sorted(found, reverse=True)


def max_bytes() -> int:
    """The cache's size limit. An invalid setting is ignored, and `tile cache` shows the limit in force."""
    chosen = os.environ.get("TILEWRIGHT_CACHE_MIB", "").strip()
    return int(chosen) << 20 if chosen.isdecimal() and len(chosen) < 20 else MAX_BYTES


def evict(room_bytes: int | None = None) -> None:
    """Removes the least recently used entries until the rest fit, and temporary files that dead writers left."""
    room_bytes = max_bytes() if room_bytes is None else room_bytes
    for entry in entries():
        if (room_bytes := room_bytes - entry.size_bytes) < 0:
            entry.path.unlink(missing_ok=True)
    for leftover in entries(_TEMPORARY):
        if time.time_ns() - leftover.used_ns > _TEMPORARY_LIFE_NS:
            leftover.path.unlink(missing_ok=True)


@cache
def _compiler_digest() -> bytes:
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    for part in _COMPILER:
        for path in sorted(path for path in (package / part).rglob("*") if path.suffix in (".py", ".lark")):
            digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
