"""A bundle's file: a ZIP archive of `manifest.json`, `manifest.sha256`, and code in files named by their SHA-256."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.lang.errors import Error
from tilewright.runtime.aot.bundles import has_bundle_suffix

FORMAT, VERSION = "tilewright bundle", 2


def file_name(data: bytes, suffix: str) -> str:
    return f"{hashlib.sha256(data).hexdigest()}.{suffix}"


def code_parts(entry: Mapping[str, Any]) -> tuple[str, ...]:
    """The fields that name an entry's files, machine code first. HIP has no use for assembly."""
    return ("hsaco",) if "hsaco" in entry else ("cubin", "ptx")


def pack(kernels: Mapping[str, Any], code: Mapping[str, bytes]) -> bytes:
    """Returns the bundle's bytes. The same content always gives the same bytes."""
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "kernels": kernels}, allow_nan=False).encode()
    members = {"manifest.json": manifest, "manifest.sha256": hashlib.sha256(manifest).hexdigest().encode(), **code}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def is_bundle(path: Path) -> bool:
    """Recognizes even a damaged bundle, by the name `manifest.json` after the 30 bytes of the first ZIP header."""
    with open(path, "rb") as file:
        start = file.read(43)
    is_truncated = has_bundle_suffix(path) and len(start) < 43 and b"PK\x03\x04".startswith(start[:4])
    return is_truncated or (start[30:] == b"manifest.json" and not _is_another_format(path))


def _is_another_format(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "manifest.sha256" not in archive.namelist()
    except zipfile.BadZipFile:
        return False


def unpack(data: bytes, path: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the manifest's kernels and the code. Every checksum is verified here, so no later call finds damage."""
    if not data:
        raise damaged(path, "the file is empty")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            text = archive.read("manifest.json") if "manifest.json" in archive.namelist() else b"{}"
            manifest = json.loads(text)
            if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
                raise Error(f"{path} is a ZIP archive, and not a bundle that `tile build --configs` wrote")
            if (version := manifest["version"]) not in range(1, VERSION + 1):
                known = f"this release reads up to {VERSION}"
                raise Error(f"{path} is a bundle of version {version}, and {known}; upgrade it")
            if archive.read("manifest.sha256") != hashlib.sha256(text).hexdigest().encode():
                raise ValueError("the manifest does not match its checksum")
            entries = [entry for kernel in manifest["kernels"].values() for entry in kernel["entries"]]
            for entry in entries if version == 1 else ():
                _upgrade_from_version_1(entry)
            code = {entry[part]: archive.read(entry[part]) for entry in entries for part in code_parts(entry)}
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, RuntimeError) as error:
        raise damaged(path, error) from None
    for name, content in code.items():
        if name != file_name(content, name.rpartition(".")[2]):
            raise damaged(path, f"{name} does not match its checksum")
    return manifest["kernels"], code


def _upgrade_from_version_1(entry: dict[str, Any]) -> None:
    """Its code never waits for the previous kernel, and it has no scratch tensors."""
    entry["overlaps"], entry["scratch"] = False, []


def damaged(path: str, reason: object) -> Error:
    return Error(f"the bundle {path} is damaged ({reason}); build it again")
