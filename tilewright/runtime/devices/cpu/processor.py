"""Detects the host CPU's vector features and core count."""

from __future__ import annotations

import os
import platform
from functools import cache

from tilewright.lowering.backends.cpu.plan import CpuFeatures


@cache
def features() -> CpuFeatures:
    """The CPU's vector width and registers. If its features cannot be read, the code is still correct, only slower."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return CpuFeatures(16, 32, converts_halves=True)
    try:
        with open("/proc/cpuinfo") as lines:
            flags = next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        flags = []
    vectors = (64, 32) if "avx512f" in flags else (32, 16) if "avx" in flags else (16, 16)
    return CpuFeatures(*vectors, converts_halves="f16c" in flags)


def cores() -> int:
    """The number of cores that this process may run on, unless `TILEWRIGHT_THREADS` overrides it."""
    if (asked := os.environ.get("TILEWRIGHT_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
