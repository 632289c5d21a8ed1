"""Writes a user's files so that a full disk or an interrupt leaves the old ones as they were."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.lang.interrupts import uninterrupted

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
"""These paths name a stream that is already open, even where that leads to a plain file."""
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EXDEV)
"""A file that may be written cannot always be replaced: its folder may be read-only, or it may be a mount point."""


def write_file(path: Path, data: bytes) -> None:
    write_files([(path, data)])


def write_files(contents: Iterable[tuple[Path, bytes]]) -> None:
    """No file is replaced until all are written. Links are followed, and owners and permissions are kept.

    A file that a rename cannot replace, or would part from its hard links or its owner, is overwritten in place.
    """
    temporaries: list[Path] = []
    overwrites: list[tuple[Path, bytes]] = []
    renames: list[tuple[Path, Path, Path]] = []
    try:
        for path, data in contents:
            with _errors_naming(path):
                if _is_stream(path):
                    path.write_bytes(data)
                    continue
                (real := Path(os.path.realpath(path))).parent.mkdir(parents=True, exist_ok=True)
                temporaries.append(temporary := real.with_name(f".{os.urandom(8).hex()}.draft"))
                if _write_temporary(temporary, real, data):
                    renames.append((path, real, temporary))
                else:
                    overwrites.append((path, data))
        with uninterrupted():
            for path, data in overwrites:  # These come first, as they may yet find the disk full.
                with _errors_naming(path):
                    _overwrite(path, data)
            for path, real, temporary in renames:
                with _errors_naming(path):
                    _replace(real, temporary)
    finally:
        for temporary in temporaries:
            with suppress(OSError):
                temporary.unlink()


def _is_stream(path: Path) -> bool:
    if os.path.abspath(path).startswith(_DESCRIPTORS):
        return True
    if not path.is_file():
        return path.exists()
    return path.is_symlink() and _is_stream(path.parent / path.readlink())


def _write_temporary(temporary: Path, real: Path, data: bytes) -> bool:
    """Writes the temporary file, and returns whether a rename can put it in the real file's place."""
    try:
        old = real.stat()
        os.close(os.open(real, os.O_WRONLY))  # A rename would replace even a file that may not be written.
    except FileNotFoundError:
        old = None
    if old and old.st_nlink > 1:
        return False
    try:
        with open(temporary, "xb") as file:
            if old and not _take_ownership_and_mode(temporary, old):
                return False
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # A network file system may find only now that it is full.
    except OSError as caught:
        if old and caught.errno in _REFUSALS:
            return False
        raise
    return True


def _take_ownership_and_mode(temporary: Path, old: os.stat_result) -> bool:
    with suppress(AttributeError, OSError):  # Only root may give a file away, and Windows has no owners.
        os.chown(temporary, old.st_uid, old.st_gid)
    with suppress(OSError):
        temporary.chmod(stat.S_IMODE(old.st_mode))
    new = temporary.stat()
    return (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid)


def _replace(real: Path, temporary: Path) -> None:
    try:
        temporary.replace(real)
    except OSError as caught:
        if caught.errno not in _REFUSALS:
            raise
        _overwrite(real, temporary.read_bytes())


def _overwrite(path: Path, data: bytes) -> None:
    """Overwrites in place. The file grows first, so that a full disk is found while the old bytes are intact."""
    old_bytes = path.stat().st_size
    try:
        with open(path, "ab") as file:
            file.write(data[old_bytes:])
    except OSError:
        os.truncate(path, old_bytes)
        raise
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC)) as file:
        file.write(data)
        file.truncate()


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Makes an `OSError` name the file that the user asked for, and not its temporary file."""
    try:
        yield
    except OSError as caught:
        raise OSError(caught.errno, caught.strerror, str(path)) from None
