"""Checks and compiles a list of configurations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.lang.errors import CompileError, Error
from tilewright.runtime.aot.bundles import archive
from tilewright.runtime.aot.bundles.configs import Config, read_config
from tilewright.runtime.aot.bundles.manifest import describe_entry, describe_kernel
from tilewright.runtime.modules import Module
from tilewright.runtime.tuning.workers import compile_ahead


@dataclass
class BundleContents:
    """The entries that were built, and the reasons why others were rejected, by number from 1."""

    built: dict[int, Config] = field(default_factory=dict)
    rejected: dict[int, str] = field(default_factory=dict)

    def pack(self) -> bytes:
        kernels: dict[str, Any] = {}
        code: dict[str, bytes] = {}
        for number, config in self.built.items():
            binary = config.build.binary
            parts = {"cubin": binary.code, "ptx": binary.assembly.encode()}
            if config.build.instance.program.target.is_amd:
                parts = {"hsaco": binary.code}
            names = {part: archive.file_name(data, part) for part, data in parts.items()}
            code |= {names[part]: data for part, data in parts.items()}
            kernel = kernels.setdefault(config.kernel.name, describe_kernel(config.kernel))
            kernel["entries"].append({"number": number, **describe_entry(config), **names})
        return archive.pack(kernels, code)


def build_bundle(
    module: Module, entries: Sequence[object], kernel_name: str | None, defines: Mapping[str, object]
) -> BundleContents:
    contents, seen = BundleContents(), dict[object, int]()
    for number, entry in enumerate(entries, 1):
        try:
            config = read_config(module, entry, kernel_name, defines)
        except Error as error:
            contents.rejected[number] = str(error)
            continue
        if (first := seen.setdefault((config.build, config.free), number)) != number:
            contents.rejected[number] = f"it is the same build as entry {first}"
        else:
            contents.built[number] = config
    compile_ahead([config.build for config in contents.built.values()], lambda: None)
    for number, config in list(contents.built.items()):
        try:
            _ = config.build.binary
        except CompileError as error:  # Any other error, such as a full disk, says nothing about the entry.
            contents.rejected[number] = str(error)
            del contents.built[number]
    return contents
