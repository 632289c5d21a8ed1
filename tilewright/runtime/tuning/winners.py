"""The winners of past tuning runs, on disk.

Each is a JSON file of its own, `KERNEL-DIGEST/DIGEST.json`, that is replaced atomically. So writers need no lock, and
none can lose another's entry. The first digest is of the kernel's sources, and the second of the `Case`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from tilewright.lang.interrupts import import_whole
from tilewright.lang.records import record
from tilewright.runtime.builds import cache
from tilewright.runtime.builds.build import warn
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.checker.definitions import Binding, Candidate

VERSION = 1


@record
class Case:
    """The key of a tuning result: calls with the same case share a winner."""

    gpu: str
    target: str
    sizes: dict[str, int]
    """Each dimension, rounded up to a power of two."""
    tensors: dict[str, str]
    """The dtype and the contiguous axis of each input."""
    parameters: dict[str, str]
    """The values that the compile-time parameters would have without tuning."""
    pinned: list[str]
    """The parameters of the kernel's `tune` lines that the caller passed."""

    @staticmethod
    def of(gpu: str, target: str, binding: Binding, inputs: Mapping[str, ArrayInfo], pinned: Collection[str]) -> Case:
        sizes = {name: size and 1 << (size - 1).bit_length() for name, size in binding.dimensions.items()}
        tensors = {
            name: f"{x.dtype}, axis {x.strides.index(1) if 1 in x.strides else None}"
            for name, x in sorted(inputs.items())
        }
        return Case(gpu, target, sizes, tensors, dict(binding.key), sorted(pinned))

    @property
    def file_name(self) -> str:
        return cache.digest_of(self)[:24] + ".json"


class _Unreadable(Exception):
    """The file is damaged."""


class _Newer(Exception):
    """The file was written by a later version."""


def folder() -> Path:
    """Where tuning results are kept. It is apart from the build cache, since they must not be evicted."""
    if chosen := os.environ.get("TILEWRIGHT_TUNING"):
        return Path(os.path.expanduser(chosen))
    if os.environ.get("TILEWRIGHT_CACHE"):
        return cache.folder() / "tuning"
    return import_whole("platformdirs").user_data_path("tilewright") / "tuning"


def stored() -> list[Path]:
    """The stored results. The folder may hold the user's files too, so only names of our pattern count."""
    digest = "[0-9a-f]" * 24
    return sorted(folder().glob(f"*-{digest}/{digest}.json"))


class Winners:
    """The tuning results of one kernel. The folder is listed once, so later calls never wait for the disk."""

    def __init__(self, kernel: str, texts: object) -> None:
        self._name = f"{kernel[:64]}-{cache.digest_of((kernel, texts))[:24]}"

    @cached_property
    def _known(self) -> dict[str, Candidate | None]:
        known: dict[str, Candidate | None] = {}
        with suppress(OSError):
            for path in sorted((folder() / self._name).glob("*.json")):
                try:
                    known[path.name] = _read(path)
                except (_Unreadable, _Newer) as error:
                    warn(f"the tuning result {path} is not used: {error}")
        return known

    def __bool__(self) -> bool:
        return bool(self._known)

    def get(self, case: Case) -> Candidate | None:
        return self._known.get(case.file_name)

    def put(self, case: Case, winner: Candidate, seconds: float) -> Path | None:
        """Stores the winner and returns its file. If it cannot be stored, this warns, and only this process uses it."""
        self._known[case.file_name] = winner
        path = folder() / self._name / case.file_name
        record = {"version": VERSION, "case": asdict(case), "winner": winner, "seconds": seconds}
        try:
            _move_if_damaged(path)
            cache.replace_file(path, json.dumps(record, indent=2).encode() + b"\n")
        except (OSError, _Newer) as error:
            warn(f"the tuning result was not stored in {path}, and lasts only for this process: {error}")
            return None
        return path


def _move_if_damaged(path: Path) -> None:
    try:
        _read(path)
    except _Unreadable as error:
        aside = path.with_suffix(f".{os.urandom(4).hex()}.damaged")
        with suppress(FileNotFoundError):  # another writer has moved it
            path.rename(aside)
            warn(f"the tuning result {path} was moved to {aside.name}: {error}")


def _read(path: Path) -> Candidate | None:
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise _Unreadable(f"it cannot be read as JSON ({error})") from None
    match record:
        case {"version": int(version)} if version > VERSION:
            raise _Newer(f"the file is of version {version}, and this release of Tilewright knows {VERSION}")
        case {"version": int(), "winner": dict(winner)} if all(
            type(x) in (bool, int, float, str) for x in winner.values()
        ):
            return winner
    raise _Unreadable("it lacks a version or a winner")
