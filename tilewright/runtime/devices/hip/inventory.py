"""Which AMD GPU is present and where HIP's library is, found from files alone, so that nothing is loaded or started."""

from __future__ import annotations

import importlib.util
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_NODES, _DEVICES = Path("/sys/class/kfd/kfd/topology/nodes"), Path("/dev")
_LIBRARY = "libamdhip64.so"
_PACKAGES = ("torch", "_rocm_sdk_core")
"""PyTorch's ROCm wheels either ship HIP, or depend on AMD's wheel of it."""
_SYSTEM_FOLDERS = ("/opt/rocm/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64")


def first_chip() -> str | None:
    """The instruction set of HIP's device 0, such as `gfx942`, or None if there is no GPU."""
    if not (gpus := list(_listed())):
        return None
    if (visible := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        gpus = _selected(gpus, visible)
    if (visible := os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))) is not None:
        gpus = _selected(gpus, visible)
    if not gpus:
        return None
    with suppress(ValueError):
        major, minor, step = map(int, os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").split("."))
        return _name(major * 10_000 + minor * 100 + step)
    return gpus[0][1]


def _selected(gpus: list[tuple[str, str]], visible: str) -> list[tuple[str, str]]:
    """The list has positions or UUIDs, and ends at the first that names no GPU."""
    chosen = []
    for word in map(str.strip, visible.lower().split(",")):
        found = [x for at, x in enumerate(gpus) if word == str(at) or (len(word) > 4 and x[0].startswith(word))]
        if not found:
            break
        chosen.append(found[0])
    return chosen


def _name(version: int) -> str:
    return f"gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}"


@cache
def _listed() -> tuple[tuple[str, str], ...]:
    """The UUID and the instruction set of each GPU that this process may open. A container also lists the others."""
    if not os.access(_DEVICES / "kfd", os.R_OK | os.W_OK):
        return ()
    found = []
    for path in sorted(_NODES.glob("[0-9]*/properties"), key=lambda path: int(path.parent.name)):
        with suppress(OSError, KeyError, ValueError):
            fields = {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
            is_ours = os.access(_DEVICES / f"dri/renderD{fields['drm_render_minor']}", os.R_OK | os.W_OK)
            if is_ours and (version := fields["gfx_target_version"]):
                found.append((f"gpu-{fields.get('unique_id', 0):016x}", _name(version)))
    return tuple(found)


def loaded_libraries() -> list[str]:
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            return list(dict.fromkeys(line[line.index("/") : -1] for line in maps if "/" in line))
    except OSError:
        return []


def library_path() -> str | None:
    """Two copies of HIP in one process would not know each other's streams, so PyTorch's comes before ROCm's."""
    roots = [*filter(None, map(os.environ.get, ("ROCM_PATH", "HIP_PATH"))), sys.prefix]
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return _own_library() or _first_in([*(f"{root}/lib" for root in roots), *searched, *_SYSTEM_FOLDERS])


def may_be_loaded() -> bool:
    """Whether this process has loaded HIP, or may yet."""
    return bool(_own_library() or (_listed() and library_path()))


def _own_library() -> str | None:
    """The copy that is loaded, or else the one that importing PyTorch would load."""
    if loaded := [path for path in loaded_libraries() if Path(path).name.startswith(_LIBRARY)]:
        return loaded[0]
    folders = list[str]()
    for package in _PACKAGES:
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
            folders += [f"{folder}/lib" for folder in (spec and spec.submodule_search_locations) or ()]
    return _first_in(folders)


def _first_in(folders: list[str]) -> str | None:
    with suppress(OSError):
        return next((str(path) for folder in folders for path in sorted(Path(folder).glob(f"{_LIBRARY}*"))), None)
    return None
