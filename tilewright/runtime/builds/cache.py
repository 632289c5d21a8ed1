"""Compiled kernels on disk. Any failure here is only a miss.

An entry is one file: `MAGIC`, the SHA-256 of the key and the rest, a line of JSON, and the cubin.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import platformdirs

from tilewright.lowering.abi import Interface
from tilewright.runtime.builds.interfaces import interface_from_json, interface_to_json

MAGIC = b"tilewright build 1\n"
MOST_BYTES = 1 << 30
_SUFFIX = ".build"
_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}\.build")
_DRAFT = re.compile(_ENTRY.pattern + r"\.\w+\.draft")
_DRAFT_LIFE_NS = 3600 * 10**9
_COMPILER = ("lang", "layouts", "targets", "semantic", "lowering")


@dataclass(frozen=True)
class Binary:
    """All that a launch needs of a build."""

    interface: Interface
    ptx: str
    cubin: bytes
    registers: int
    warnings: tuple[str, ...]


def folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright")))


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def key_of(*parts: object) -> str:
    """Of the parts' `repr`, and of the compiler's own source, so that editing the compiler is never a stale hit."""
    return digest_of((_compiler_digest(), parts))


def read(key: str) -> Binary | None:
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
    line, _, cubin = body.partition(b"\n")
    try:
        fields = json.loads(line)
        return Binary(interface_from_json(fields), fields["ptx"], cubin, fields["registers"], tuple(fields["warnings"]))
    except (ValueError, KeyError, TypeError, ImportError):
        return None


def write(key: str, binary: Binary) -> None:
    fields = {"ptx": binary.ptx, "registers": binary.registers, "warnings": binary.warnings}
    body = json.dumps(interface_to_json(binary.interface) | fields).encode() + b"\n" + binary.cubin
    with contextlib.suppress(OSError):
        replace_file(folder() / (key + _SUFFIX), MAGIC + _digest(key, body) + body)
        sweep()


def replace_file(path: Path, data: bytes) -> None:
    """A reader sees the old content or the new, and never a part."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(".draft", f"{path.name}.", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


class CacheEntry(NamedTuple):
    used_ns: int
    size_bytes: int
    path: Path


def entries(pattern: re.Pattern[str] = _ENTRY) -> list[CacheEntry]:
    """The last used first. The folder may be the user's own, so only a file named as ours counts."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as listing:
        for item in (item for item in listing if pattern.fullmatch(item.name)):
            with contextlib.suppress(OSError):
                status = item.stat()
                found.append(CacheEntry(status.st_mtime_ns, status.st_size, Path(item.path)))
    return sorted(found, reverse=True)


def most_bytes() -> int:
    """A setting that is no number is ignored, like any other failure here. `tile cache` shows what holds."""
    chosen = os.environ.get("TILEWRIGHT_CACHE_MIB", "").strip()
    return int(chosen) << 20 if chosen.isdecimal() and len(chosen) < 20 else MOST_BYTES


def sweep(room_bytes: int | None = None) -> None:
    """Removes the entries that were used longest ago, until the rest fit, and the drafts of writers that died."""
    room_bytes = most_bytes() if room_bytes is None else room_bytes
    for entry in entries():
        if (room_bytes := room_bytes - entry.size_bytes) < 0:
            entry.path.unlink(missing_ok=True)
    for draft in entries(_DRAFT):
        if time.time_ns() - draft.used_ns > _DRAFT_LIFE_NS:
            draft.path.unlink(missing_ok=True)


@cache
def _compiler_digest() -> bytes:
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    for part in _COMPILER:
        for path in sorted(path for path in (package / part).rglob("*") if path.suffix in (".py", ".lark")):
            digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
